"""The package installs and runs where its kernels cannot be built, and without Triton."""

import os
import sys

from tests.ports.conftest import run

PROGRAM = """
import sys
sys.modules["triton"] = None
import torch, fastgru.__main__
stock, x = torch.nn.GRU(2, 3), torch.randn(4, 2)
expected = stock(x)
torch.testing.assert_close(fastgru.convert(stock)(x), expected)
print(fastgru.__file__)
fastgru.__main__.main(["info"])
"""


def install_and_describe(origin, site, **environment):
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, origin]
    run(*command, env=os.environ | environment)
    # Without `site`, an editable install cannot lend its extension.
    path = os.pathsep.join([str(site), *(each for each in sys.path if "site-packages" in each)])
    found = run(sys.executable, "-Sc", PROGRAM, cwd=site, env=os.environ | {"PYTHONPATH": path})
    assert found.startswith(str(site))
    return found


def test_a_git_url_installs_without_a_compiler(source, tmp_path):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy", cwd=source)
    found = install_and_describe(f"git+{source.as_uri()}", tmp_path / "site", CXX="/bin/false")
    assert "no C++ compiler was found" in found


def test_it_installs_where_the_compiler_rejects_the_kernels(source, tmp_path):
    (source / "csrc/core/views.h").write_text("#error unsupported\n")
    assert "it failed to compile" in install_and_describe(source, tmp_path / "site")
