// Runs random models on every instruction set, under random schedules, threads and devices, and
// checks that all give the same bits. It prints a digest of them, to compare across machines.
// It needs no Python, so that it can run under sanitizers and emulators. Usage: selftest [MODELS]
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "kernels/dispatch.h"
#include "runtime/check.h"
#include "sampling.h"
#include "scalar.h"
#include "selftest/random_model.h"

namespace qiln {

extern const Kernels emulated_avxvnni, emulated_avx512;

namespace {

constexpr int kSequences = 3, kPagesEach = RandomModel::kPositions / kPage;

int count_formats() {
  int count = 0;
  while (names_of(Format{})[count]) ++count;
  return count;
}

struct Digest {
  uint64_t value = 0xcbf29ce484222325;
  void add(uint64_t word) { value = (value ^ word) * 0x100000001b3; }
};

struct Sequence {
  std::vector<int32_t> tokens, pages;
  std::unique_ptr<Adapter> adapter;
  size_t done = 0;
  int slot;  // of its recurrent state; its neighbour is its other one
  Digest digest;
};

void record(const Kernels& kernels, const float* logits, int count, Digest& digest) {
  for (int i = 0; i < count; ++i) {
    require(std::isfinite(logits[i]), "a logit is not finite");
    digest.add(reinterpret<uint32_t>(logits[i]));
  }
  digest.add(sample(kernels, logits, count, {2, int64_t(digest.value % 3) * 2, 0.8f, 0.01f},
                    digest.value));
}

// Everything but `schedule` and `kernels` follows from the seed, so those must not show in the
// result.
uint64_t run(const Kernels& kernels, uint32_t seed, Dice& schedule) {
  const RandomModel source(kernels, seed, Format(seed % count_formats()));
  std::vector<Device> devices(schedule.between(1, 2));
  for (Device& device : devices) device.threads = schedule.between(1, 3);
  Model model(kernels, source.program(), devices, true, Dice(seed).member<KvFormat>(),
              kSequences * kPagesEach, 2 * kSequences);
  const int vocabulary = source.program().vocabulary;

  Dice dice(seed);
  Sequence sequences[kSequences];
  size_t left = 0;
  for (int s = 0; s < kSequences; ++s) {
    sequences[s].tokens.resize(dice.between(1, s == 0 ? RandomModel::kPositions : 70));
    for (int32_t& token : sequences[s].tokens) token = dice.between(0, vocabulary - 1), ++left;
    for (int page = kPagesEach; page-- > 0;) sequences[s].pages.push_back(page * kSequences + s);
    sequences[s].slot = 2 * s;
    if (s > 0) sequences[s].adapter = source.adapter(model, seed + s);
  }
  while (left > 0) {
    std::vector<Chunk> chunks;
    std::vector<Sequence*> owners;
    for (Sequence& sequence : sequences) {
      const int wish = schedule.between(0, schedule.flip() ? 2 : 90);
      const int count = std::min<int>(wish, sequence.tokens.size() - sequence.done);
      if (count == 0) continue;
      const auto first = sequence.tokens.begin() + sequence.done;
      chunks.push_back({{first, first + count},
                        int(sequence.done),
                        sequence.pages,
                        sequence.adapter.get(),
                        count});
      chunks.back().state_in = sequence.slot;
      chunks.back().state_out = sequence.slot ^= schedule.flip();
      owners.insert(owners.end(), count, &sequence);
      sequence.done += count, left -= count;
    }
    Memory memory;
    const Buffer logits = reserve_rows(memory, model.check(chunks), vocabulary);
    model.step(chunks, logits);
    for (size_t row = 0; row < owners.size(); ++row)
      record(kernels, logits.row(row), vocabulary, owners[row]->digest);
  }
  Digest all;
  for (const Sequence& sequence : sequences) all.add(sequence.digest.value);
  return all.value;
}

int check(int models) {
  std::vector<const Kernels*> sets = usable_kernels();
#ifdef QILN_WITH_emulated
  if (sets.size() > 1) sets.insert(sets.end(), {&emulated_avxvnni, &emulated_avx512});
#endif
  for (const Kernels* kernels : sets) std::fprintf(stderr, "checking %s\n", kernels->name);
  Dice schedule(1);
  Digest all;
  for (int seed = 0; seed < models; ++seed) {
    const uint64_t expected = run(*sets[0], seed, schedule);
    for (const Kernels* kernels : sets) {
      if (run(*kernels, seed, schedule) == expected) continue;
      std::fprintf(stderr, "model %d gives other bits on %s\n", seed, kernels->name);
      return 1;
    }
    all.add(expected);
  }
  std::printf("%d models agree: %016llx\n", models, static_cast<unsigned long long>(all.value));
  return 0;
}

}  // namespace
}  // namespace qiln

int main(int count, char** arguments) {
  try {
    return qiln::check(count > 1 ? std::atoi(arguments[1]) : 2 * qiln::count_formats());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
