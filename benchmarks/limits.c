// Prints the bytes that THREADS threads read from memory in a second, and the float32 operations
// that they do in one. Each is the best of several tries.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float vector __attribute__((vector_size(4 * LANES)));

// Enough independent chains to hide an FMA's latency, and enough runs to keep the prefetcher busy.
enum { CHAINS = 12, RUNS = 4, TRIES = 8, REPEATS = 50000000 };
static const size_t RUN = (96u << 20) / sizeof(vector) + 67;  // Odd, so runs share no cache set.
static volatile vector sink, factor;

static double read_memory(const vector *memory) {
  const vector *own = memory + omp_get_thread_num() * RUNS * RUN;
  vector sums[RUNS] = {0};
  for (size_t at = 0; at < RUN; at++)
    for (int run = 0; run < RUNS; run++) sums[run] += own[run * RUN + at];
  for (int run = 0; run < RUNS; run++) sink = sums[run];
  return (double)RUNS * RUN * sizeof(vector);
}

static double multiply(const vector *memory) {
  vector sums[CHAINS], by = factor;
  for (int chain = 0; chain < CHAINS; chain++) sums[chain] = memory[chain];
  for (int repeat = 0; repeat < REPEATS; repeat++)
    for (int chain = 0; chain < CHAINS; chain++) sums[chain] = sums[chain] * by + by;
  for (int chain = 0; chain < CHAINS; chain++) sink = sums[chain];
  return 2.0 * LANES * CHAINS * REPEATS;
}

static double best_rate(double (*work)(const vector *), const vector *memory) {
  double best = 0;
  for (int attempt = 0; attempt < TRIES; attempt++) {
    double start = omp_get_wtime(), done = 0;
#pragma omp parallel num_threads(THREADS) reduction(+ : done)
    done += work(memory);
    double rate = done / (omp_get_wtime() - start);
    if (rate > best) best = rate;
  }
  return best;
}

int main(void) {
  size_t bytes = THREADS * RUNS * RUN * sizeof(vector);
  vector *memory = aligned_alloc(sizeof(vector), bytes);
  if (!memory) return 1;
  memset(memory, 0x3c, bytes);
  printf("%g %g\n", best_rate(read_memory, memory), best_rate(multiply, memory));
}
