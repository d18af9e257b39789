// Runs random models on every instruction set, under random schedules, threads and devices, and
// checks that all give the same bits. It prints a digest of them, to compare across machines.
// It needs no Python, so that it can run under sanitizers and emulators. Usage: selftest [MODELS]
#include <algorithm>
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

constexpr int kTopLogits = 2, kSequences = 3, kPagesEach = RandomModel::kPositions / kPage;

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
  int done = 0, span_begin, span_end;  // the tokens of the span attend both ways
  int slot;                            // of its recurrent state; its neighbour is its other one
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

// Of a row that may have been screened, only the greatest logits count.
void record_top(const float* logits, int count, Digest& digest) {
  std::vector<std::pair<float, int>> ranked;
  for (int i = 0; i < count; ++i) ranked.push_back({-logits[i], i});
  std::partial_sort(ranked.begin(), ranked.begin() + kTopLogits, ranked.end());
  for (int i = 0; i < kTopLogits; ++i)
    digest.add(reinterpret<uint32_t>(ranked[i].first)), digest.add(ranked[i].second);
}

Model open(const Kernels& kernels, const RandomModel& source, uint32_t seed, Dice& schedule) {
  std::vector<Device> devices(schedule.between(1, 2));
  for (Device& device : devices) device.threads = schedule.between(1, 3);
  return Model(kernels, source.program(), devices, true, Dice(seed).member<KvFormat>(),
               kSequences * kPagesEach, 2 * kSequences);
}

uint64_t run_decoder(const Kernels& kernels, uint32_t seed, Format format, Dice& schedule) {
  const RandomModel source(kernels, seed, format, RandomModel::Kind::decoder);
  Model model = open(kernels, source, seed, schedule);
  const int vocabulary = source.program().vocabulary;

  const bool screens = format == Format::q8_split;

  Dice dice(seed);
  Sequence sequences[kSequences];
  size_t left = 0;
  for (int s = 0; s < kSequences; ++s) {
    sequences[s].tokens.resize(dice.between(1, s == 0 ? RandomModel::kPositions : 70));
    for (int32_t& token : sequences[s].tokens) token = dice.between(0, vocabulary - 1), ++left;
    for (int page = kPagesEach; page-- > 0;) sequences[s].pages.push_back(page * kSequences + s);
    const int length = sequences[s].tokens.size();
    sequences[s].span_begin = dice.between(0, length);
    sequences[s].span_end = dice.between(sequences[s].span_begin, length);
    sequences[s].slot = 2 * s;
    if (s > int(screens)) sequences[s].adapter = source.adapter(model, seed + s);
  }
  while (left > 0) {
    std::vector<Chunk> chunks;
    std::vector<Sequence*> owners;
    for (Sequence& sequence : sequences) {
      const int wish = schedule.between(0, schedule.flip() ? 2 : 90);
      const auto in_span = [&](int at) {
        return within(at, sequence.span_begin, sequence.span_end - 1);
      };
      int end = std::min<int>(sequence.done + wish, sequence.tokens.size());
      if (in_span(end - 1)) end = sequence.span_end;
      const int count = end - sequence.done;
      if (count == 0) continue;
      const auto first = sequence.tokens.begin() + sequence.done;
      chunks.push_back(
          {{first, first + count}, sequence.done, sequence.pages, sequence.adapter.get(), count});
      if (sequence.done < sequence.span_end && end > sequence.span_begin)
        for (int at = sequence.done; at < end; ++at)
          chunks.back().visible_until.push_back(in_span(at) ? sequence.span_end - 1 : at);
      if (screens && schedule.between(0, 3)) chunks.back().top_k = kTopLogits;
      chunks.back().state_in = sequence.slot;
      chunks.back().state_out = sequence.slot ^= schedule.flip();
      owners.insert(owners.end(), count, &sequence);
      sequence.done += count, left -= count;
    }
    Memory memory;
    const Buffer logits = reserve_rows(memory, model.check(chunks), vocabulary);
    model.step(chunks, logits);
    for (size_t row = 0; row < owners.size(); ++row)
      if (screens) record_top(logits.row(row), vocabulary, owners[row]->digest);
      else record(kernels, logits.row(row), vocabulary, owners[row]->digest);
  }
  Digest all;
  for (const Sequence& sequence : sequences) all.add(sequence.digest.value);
  return all.value;
}

// Pictures run alone, or share a step.
uint64_t run_tower(const Kernels& kernels, uint32_t seed, Format format, Dice& schedule) {
  const RandomModel source(kernels, seed, format, RandomModel::Kind::tower);
  Model model = open(kernels, source, seed, schedule);
  const Program& program = source.program();
  Dice dice(seed);
  const auto numbers = [&](size_t count, int highest) {
    std::vector<int32_t> drawn(count);
    for (int32_t& number : drawn) number = dice.between(0, highest);
    return drawn;
  };
  const std::unique_ptr<Adapter> adapter = source.adapter(model, seed);
  std::vector<float> patches[kSequences], weights[kSequences];
  std::vector<Chunk> chunks;
  Digest digest;
  for (int s = 0; s < kSequences; ++s) {
    const int wanted = dice.between(1, (s == 0 ? RandomModel::kPositions : 70) / program.merge);
    const int count = wanted * program.merge;
    Chunk chunk{std::vector<int32_t>(count), 0, {}, s == 1 ? adapter.get() : nullptr, wanted};
    patches[s] = dice.floats(count * program.row_width, 1), chunk.rows = patches[s].data();
    weights[s] = dice.floats(count * program.table_taps, 1);
    chunk.table_weights = weights[s].data();
    chunk.table_rows = numbers(weights[s].size(), program.table_size - 1);
    chunk.rotary_positions = numbers(count * program.rotary_axes, 40);
    chunk.segment_ids = numbers(count, s + 1);
    chunks.push_back(chunk);
    if (s + 1 < kSequences && schedule.flip()) continue;
    Memory memory;
    const size_t rows = model.check(chunks);
    const Buffer out = reserve_rows(memory, rows, program.output_width());
    model.step(std::exchange(chunks, {}), out);
    for (size_t row = 0; row < rows; ++row)
      record(kernels, out.row(row), program.output_width(), digest);
  }
  return digest.value;
}

// Everything but `schedule` and `kernels` follows from the seed, so those must not show in the
// result.
uint64_t run(const Kernels& kernels, uint32_t seed, Dice& schedule) {
  const Format format = Format(seed % count_formats());
  Digest both;
  both.add(run_decoder(kernels, seed, format, schedule));
  both.add(run_tower(kernels, seed, format, schedule));
  return both.value;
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
