// A small decoder or tower with odd sizes and every kind of layer, the same for a seed on every
// machine.
#pragma once

#include <random>
#include <set>

#include "runtime/model.h"

namespace qiln {

// The standard distributions differ between libraries; the engine itself does not.
class Dice {
 public:
  explicit Dice(uint32_t seed) : engine_(seed) {}
  int between(int low, int high) { return low + engine_() % (high - low + 1); }
  bool flip() { return between(0, 1); }
  std::vector<float> floats(size_t count, float reach);
  std::vector<int32_t> numbers(size_t count, int highest);

  template <class Kind>
  Kind member() {
    int count = 0;
    while (names_of(Kind{})[count]) ++count;
    return Kind(between(0, count - 1));
  }

 private:
  std::mt19937 engine_;
};

class RandomModel {
 public:
  static constexpr int kPositions = 320;
  static constexpr int kAlignedLength = 132;  // of a source; any merge divides it

  enum class Kind { decoder, tower };

  RandomModel(const Kernels& kernels, uint32_t seed, Format format, Kind kind);

  const Program& program() const { return program_; }
  static std::set<std::string> kinds_added;  // to any model so far
  std::unique_ptr<Adapter> adapter(const Model& model, uint32_t seed) const;

 private:
  int buffer(int width);
  int matrix(int outputs, int inputs, Format format, int terms = 1);
  void declare(const char* kind, Field::Items fields);
  int add(const char* kind, int out, Field::Items fields);
  Field projection(const char* name, int outputs, int inputs);
  Field branch(int out, int inputs, bool gated = false);
  Field activation();
  void project(int x, Field::Items branches);
  int norm(int x, int size);
  int attention(int x, int axes, Field::Items rules = {});  // no rules: random causal ones
  int sparse_attention(int x);
  int latent_attention(int x);
  int cross_attention(int x, bool aligned);
  int streams(int x);
  int ngrams(int vocabulary);
  int recurrent(int x);
  int convolutions(int x);
  int relative_attention(int x);
  int mlp(int x);
  int experts(int x);
  void join(int x, int branch, double scale = 1);
  void build_decoder();
  void build_tower();

  const Kernels& kernels_;
  Dice dice_;
  Format format_;
  Memory weights_;
  size_t used_ = 0;
  Program program_;
  int width_, source_heads_, source_dim_, sites_ = 0;  // a seed's tower and decoder share these
};

}  // namespace qiln
