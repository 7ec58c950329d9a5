// The simulated machine: its cards, each thread's context, and the rules that all launches obey.
// No kernel runs. A card's memory is only a range of addresses, so the host crashes if it reads
// one.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <string>
#include <vector>

namespace machine {

struct Model {
  const char* name;
  int arch, processors, shared_bytes, threads_per_processor;
  size_t memory;
};

struct Stream {
  int card;
  unsigned long long capture = 0;  // the number of the capture under way, if any
};

// What a listener is told.
struct Launch {
  const char* library;
  std::string name;
  void* stream;
  std::vector<unsigned> grid, block;
  unsigned shared_bytes = 0;
  bool cooperative = false;
  size_t binary = 0;                // a hash of the code
  std::vector<uint64_t> arguments;  // a word each; a struct takes several
};

constexpr int kNone = -1;

// Those that CUDA_VISIBLE_DEVICES leaves.
const std::vector<Model>& cards();
int attribute(int card, int which);

// This thread's stack of contexts. A card has one context, which is named by the card's index.
extern thread_local std::vector<int> contexts;
int current_context();
void set_context(int card);
// The runtime's current card. The runtime gives a thread card 0 if it has no context.
int runtime_card();
bool& is_active(int card);

void* allocate(size_t bytes);
void release(void* address);
size_t free_bytes();
int card_holding(uint64_t address);

// Null for the default stream.
Stream* created_stream(void* handle);
void begin_capture(Stream* stream);
void end_capture(Stream* stream);
extern thread_local int capture_mode;

// These return a CUDA status, whose numbers are the same in the driver and the runtime.
int refuse(int status, const std::string& who, const char* why);
int check_not_capturing(const char* who);
int check_stream(void* stream, const std::string& who);
int enqueue(const Launch& launch);
void tell_listener(const Launch& launch);
int wait_for_card(const char* who);

// Whether a test has planted a failure of this function.
bool fails(const char* function);

}  // namespace machine
