// Runs random models on every instruction set, under random schedules, threads and devices, and
// checks that all give the same bits. It prints a digest of them, to compare across machines.
// A full run fails if any op or kernel goes unused. It needs no Python, so that it can run under
// sanitizers and emulators. Usage: selftest [MODELS]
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
constexpr int kAligned = 1;  // the sequence whose cross-attention weights are an output

int count_formats() {
  int count = 0;
  while (names_of(Format{})[count]) ++count;
  return count;
}

struct Digest {
  uint64_t value = 0xcbf29ce484222325;
  void add(uint64_t word) { value = (value ^ word) * 0x100000001b3; }
  void add(const float* values, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      require(std::isfinite(values[i]), "a value is not finite");
      add(reinterpret<uint32_t>(values[i]));
    }
  }
};

// What a tower made of a picture, for the decoder to attend to.
struct Source {
  Memory memory;
  size_t bytes;
  int length;

  void lend(Chunk& chunk) const {
    chunk.source = memory.as<uint8_t>(), chunk.source_bytes = bytes, chunk.source_length = length;
  }
};

struct Sequence {
  std::vector<int32_t> tokens, pages;
  std::vector<float> rows, states;  // both by position
  std::unique_ptr<Adapter> adapter;
  int done = 0, span_begin, span_end;  // the tokens of the span are rows, and attend both ways
  int slot;                            // of its recurrent state; its neighbour is its other one
  Digest digest;

  bool in_span(int at) const { return within(at, span_begin, span_end - 1); }
};

void record(const Kernels& kernels, const float* logits, int count, Digest& digest) {
  digest.add(logits, count);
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

Model open(const Kernels& kernels, const RandomModel& random, uint32_t seed, Dice& schedule) {
  std::vector<Device> devices(schedule.between(1, 2));
  for (Device& device : devices) device.threads = schedule.between(1, 3);
  return Model(kernels, random.program(), devices, true, Dice(seed).member<KvFormat>(),
               kSequences * kPagesEach, 2 * kSequences);
}

// The result and the side output of one step.
struct Outputs {
  Memory memory[2];
  size_t rows;
  Buffer result, side{};

  Outputs(Model& model, const std::vector<Chunk>& chunks)
      : rows(model.check(chunks)),
        result(reserve_rows(memory[0], rows, model.program()->output_width())) {
    std::fill_n(result.data, rows * result.stride, 0.0f);  // a shortlist leaves some as they are
    for (int width : model.program()->side_outputs) side = reserve_rows(memory[1], rows, width);
    model.step(chunks, result, side.data ? std::vector{side} : std::vector<Buffer>());
  }
};

// Its tokens up to `end`, and perhaps wrong guesses after them.
Chunk next_chunk(const Program& program, Sequence& sequence, int end, Dice& schedule) {
  const int start = sequence.done, count = end - start;
  const bool guesses = start > 0 && end + 2 <= RandomModel::kPositions && schedule.flip();
  Chunk chunk{{&sequence.tokens[start], sequence.tokens.data() + end},
              start,
              sequence.pages,
              sequence.adapter.get(),
              count + 2 * guesses};
  chunk.tokens.resize(chunk.wanted);
  if (start < sequence.span_end && end > sequence.span_begin) {
    chunk.rows = &sequence.rows[start * program.row_width];
    for (int at = start; at < chunk.end(); ++at) {
      chunk.row_mask.push_back(sequence.in_span(at));
      chunk.visible_until.push_back(sequence.in_span(at) ? sequence.span_end - 1 : at);
    }
  }
  if (program.state_width)
    chunk.last_states = &sequence.states[start * program.state_width],
    chunk.states_wanted = chunk.wanted;
  chunk.state_in = sequence.slot, chunk.settled = guesses ? count : 0;
  chunk.state_out = guesses ? sequence.slot ^ 1 : sequence.slot ^= schedule.flip();
  sequence.done = end;
  return chunk;
}

void record_memories(Model& model, const Sequence& sequence, Digest& digest) {
  const Program& program = *model.program();
  const size_t length = sequence.tokens.size();
  digest.add(sequence.states.data(), length * program.state_width);
  for (size_t layer = 0; layer < program.kv_layers.size(); ++layer) {
    const KvLayer& kv = program.kv_layers[layer];
    std::vector<float> keys(length * kv.heads * kv.head_dim);
    std::vector<float> values(kv.rotary ? length * kv.rotary : keys.size());
    model.cache().read(model.kernels(), layer, sequence.pages, length, keys.data(), values.data());
    digest.add(keys.data(), keys.size()), digest.add(values.data(), values.size());
  }
}

void run_decoder(const Kernels& kernels, uint32_t seed, Format format, const Source* sources,
                 Dice& schedule, Digest& digest) {
  const RandomModel random(kernels, seed, format, RandomModel::Kind::decoder);
  const Program& program = random.program();
  Model model = open(kernels, random, seed, schedule);
  model.set_reading({schedule.between(1, kMaxStreams), size_t(schedule.between(0, 4096))});
  const bool screens = format == Format::q8_split;
  std::vector<int32_t> listed;
  for (int group = 0; group * kGroup < program.vocabulary; ++group)
    if (group % 3 != 1) listed.push_back(group);
  if (seed % (screens ? 2 : 4) == 0) model.set_shortlist(listed);

  Dice dice(seed);
  Sequence sequences[kSequences];
  size_t left = 0;
  for (int s = 0; s < kSequences; ++s) {
    Sequence& sequence = sequences[s];
    const int length = dice.between(1, s == 0 ? RandomModel::kPositions : 70);
    sequence.tokens = dice.numbers(length, program.vocabulary - 1), left += length;
    for (int page = kPagesEach; page-- > 0;) sequence.pages.push_back(page * kSequences + s);
    sequence.span_begin = dice.between(0, length);
    sequence.span_end = dice.between(sequence.span_begin, length);
    sequence.rows = dice.floats(length * program.row_width, 1);
    sequence.states.resize((length + 2) * program.state_width);
    sequence.slot = 2 * s;
    if (s > int(screens)) sequence.adapter = random.adapter(model, seed + s);
  }
  while (left > 0) {
    std::vector<Chunk> chunks;
    std::vector<int> owners;  // by row; a guess has none
    for (int s = 0; s < kSequences; ++s) {
      Sequence& sequence = sequences[s];
      const int wish = schedule.between(0, schedule.flip() ? 2 : 90);
      int end = std::min<int>(sequence.done + wish, sequence.tokens.size());
      if (sequence.in_span(end - 1)) end = sequence.span_end;
      const int count = end - sequence.done;
      if (count == 0) continue;
      Chunk& chunk = chunks.emplace_back(next_chunk(program, sequence, end, schedule));
      sources[s].lend(chunk), chunk.aligned = s == kAligned && program.aligned_length;
      if (screens && schedule.between(0, 3)) chunk.top_k = kTopLogits;
      owners.insert(owners.end(), count, s), owners.insert(owners.end(), chunk.wanted - count, -1);
      left -= count;
    }
    const Outputs out(model, chunks);
    for (size_t row = 0; row < out.rows; ++row) {
      if (owners[row] < 0) continue;
      Digest& own = sequences[owners[row]].digest;
      if (screens) record_top(out.result.row(row), program.vocabulary, own);
      else record(kernels, out.result.row(row), program.vocabulary, own);
      if (owners[row] == kAligned) own.add(out.side.row(row), program.aligned_length);
    }
  }
  for (const Sequence& sequence : sequences)
    digest.add(sequence.digest.value), record_memories(model, sequence, digest);
}

// Pictures run alone, or share a step.
void run_tower(const Kernels& kernels, uint32_t seed, Format format, Source* sources,
               Dice& schedule, Digest& digest) {
  const RandomModel random(kernels, seed, format, RandomModel::Kind::tower);
  Model model = open(kernels, random, seed, schedule);
  const Program& program = random.program();
  Dice dice(seed);
  const std::unique_ptr<Adapter> adapter = random.adapter(model, seed);
  std::vector<float> patches[kSequences], weights[kSequences];
  std::vector<Chunk> chunks;
  for (int s = 0; s < kSequences; ++s) {
    const int merged = s == kAligned
                           ? RandomModel::kAlignedLength / program.merge
                           : dice.between(1, (s ? 70 : RandomModel::kPositions) / program.merge);
    const int count = merged * program.merge;
    Chunk chunk{std::vector<int32_t>(count),
                0,
                {},
                s == 1 ? adapter.get() : nullptr,
                program.one_row ? 1 : merged};
    patches[s] = dice.floats(count * program.row_width, 1), chunk.rows = patches[s].data();
    weights[s] = dice.floats(count * program.table_taps, 1);
    chunk.table_weights = weights[s].data();
    chunk.table_rows = dice.numbers(weights[s].size(), program.table_size - 1);
    chunk.rotary_positions = dice.numbers(count * program.rotary_axes, 40);
    chunk.segment_ids = dice.numbers(count, s + 1), chunk.token_types = dice.numbers(count, 1);
    if (s == 2) chunk.row_padding = dice.numbers(count, 1);
    const size_t bytes =
        program.source_page_bytes(model.cache().format(), 1) * steps_in(count, kPage);
    sources[s] = {Memory(bytes), bytes, count}, sources[s].lend(chunk);
    chunks.push_back(chunk);
    if (s + 1 < kSequences && schedule.flip()) continue;
    const Outputs out(model, std::exchange(chunks, {}));
    for (size_t row = 0; row < out.rows; ++row) {
      record(kernels, out.result.row(row), program.output_width(), digest);
      digest.add(out.side.row(row), program.side_outputs[0]);
    }
  }
}

// Everything but `schedule` and `kernels` follows from the seed, so those must not show in the
// result.
uint64_t run(const Kernels& kernels, uint32_t seed, Dice& schedule) {
  const Format format = Format(seed % count_formats());
  Digest digest;
  Source sources[kSequences];
  run_tower(kernels, seed, format, sources, schedule, digest);
  run_decoder(kernels, seed, format, sources, schedule, digest);
  const std::vector<uint8_t> bytes(4096, seed);
  kernels.read_memory({bytes.data(), 1024, 2048, 2, 256});  // its result means nothing
  return digest.value;
}

// The first set's kernels, which note that they were called.
std::map<std::string, std::atomic<bool>> called;

const Kernels& watched(const Kernels& kernels) {
  static const Kernels& real = kernels;
  static Kernels table = kernels;
#define QILN_WATCH(name)                                 \
  static std::atomic<bool>& seen_##name = called[#name]; \
  table.name = [](auto... arguments) {                   \
    seen_##name.store(true, std::memory_order_relaxed);  \
    return real.name(arguments...);                      \
  };
  QILN_KERNELS(QILN_WATCH)
  return table;
}

void require_coverage() {
  std::string missing;
  for (const auto& [name, seen] : called)
    if (!seen) missing += " " + name;
  for (const auto& kind : Program::kinds())
    if (!RandomModel::kinds_added.count(kind.first)) missing += " " + kind.first;
  if (!missing.empty()) throw std::runtime_error("no model has used:" + missing);
}

int check(int models) {
  std::vector<const Kernels*> sets = usable_kernels();
#ifdef QILN_WITH_emulated
  if (sets.size() > 1) sets.insert(sets.end(), {&emulated_avxvnni, &emulated_avx512});
#endif
  for (const Kernels* kernels : sets) std::fprintf(stderr, "checking %s\n", kernels->name);
  const Kernels& first = watched(*sets[0]);
  Dice schedule(1);
  Digest all;
  for (int seed = 0; seed < models; ++seed) {
    const uint64_t expected = run(first, seed, schedule);
    for (const Kernels* kernels : sets) {
      if (run(*kernels, seed, schedule) == expected) continue;
      std::fprintf(stderr, "model %d gives other bits on %s\n", seed, kernels->name);
      return 1;
    }
    all.add(expected);
  }
  if (models >= 2 * count_formats()) require_coverage();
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
