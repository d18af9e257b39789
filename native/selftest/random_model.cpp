#include "selftest/random_model.h"

#include <deque>

#include "packing.h"
#include "runtime/check.h"
#include "scalar.h"

namespace qiln {
namespace {

constexpr size_t kWeightBytes = 8 << 20;

std::vector<uint8_t> stored_as(Format format, const std::vector<float>& values) {
  std::vector<uint8_t> bytes(values.size() * element_bytes(format));
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t narrow = format == Format::float16 ? to_half(values[i]).bits
                                                      : reinterpret<uint32_t>(values[i]) >> 16;
    if (format == Format::float32) std::memcpy(&bytes[4 * i], &values[i], 4);
    else std::memcpy(&bytes[2 * i], &narrow, 2);
  }
  return bytes;
}

}  // namespace

std::vector<float> Dice::floats(size_t count, float reach) {
  std::vector<float> values(count);
  for (float& value : values) value = between(-1000000, 1000000) * 1e-6f * reach;
  return values;
}

int RandomModel::buffer(int width) {
  program_.add_buffer(width);
  return program_.widths.size() - 1;
}

int RandomModel::matrix(int outputs, int inputs, Format format, int terms) {
  const Format plain_format = is_quantized(format) ? Format::float32 : format;
  const std::vector<uint8_t> plain =
      stored_as(plain_format, dice_.floats(size_t(outputs) * inputs, 0.3f));
  const size_t offset = used_, bytes = group_bytes(format, inputs);
  for (size_t group = 0; group < steps_in(outputs, kGroup); ++group, used_ += bytes)
    require(used_ + bytes <= kWeightBytes &&
                pack_group(kernels_,
                           {plain.data(), plain_format, size_t(outputs), size_t(inputs), nullptr},
                           group, format, weights_.as<uint8_t>() + used_),
            "packing failed");
  program_.add_matrix(offset, format, outputs, inputs, dice_.floats(terms == 2 ? inputs : 0, 2),
                      terms);
  return program_.matrices.size() - 1;
}

Branch RandomModel::branch(int outputs, int inputs, bool gated) {
  const auto projection = [&] {
    return Projection{matrix(outputs, inputs, format_), sites_++,
                      dice_.floats(dice_.flip() ? outputs : 0, 0.5f)};
  };
  Branch made{buffer(outputs), projection(), {}, {}};
  if (gated) made.kind = Activation(dice_.between(0, 5)), made.second = projection();
  return made;
}

int RandomModel::norm(int x, int size) {
  const int out = buffer(program_.widths[x]);
  program_.add(Norm{out, x, dice_.floats(size, 1.5f), dice_.floats(dice_.flip() ? size : 0, 0.5f),
                    1e-5f, dice_.flip()});
  return out;
}

int RandomModel::attention(int x) {
  const bool crowd = dice_.between(0, 5) == 0;  // more heads on one KV head than a tile has rows
  const int kv_heads = crowd ? 1 : dice_.between(1, 3),
            heads = crowd ? 51 : kv_heads * dice_.between(1, 5);
  const int dim = dice_.between(2, crowd ? 7 : 70);
  const Project qkv{x,
                    {branch(heads * dim, width_), branch(kv_heads * dim, width_),
                     branch(kv_heads * dim, width_)}};
  program_.add(qkv);
  const int q = norm(qkv.branches[0].out, dim), k = qkv.branches[1].out, v = qkv.branches[2].out;
  const int pairs = dice_.between(1, dim / 2);
  program_.add_rotation({dice_.floats(pairs, 1), 1.1f});
  const bool interleaved = dice_.flip();
  for (int turned : {q, k})
    program_.add(Rope{turned, turned, int(program_.rotations.size() - 1), dim, interleaved});
  program_.add(Adjust{v, v, 0.9f, -2, 3, 0});
  const ScoreRules rules{dice_.flip() ? kMaxPosition : dice_.between(1, 200),
                         dice_.flip() ? 5.0f : 0.0f, 0.5f, dice_.flip()};
  const int out = buffer(heads * dim);
  program_.add(Attention{out, q, k, v, heads, kv_heads, dim, 0.3f, rules,
                         dice_.floats(dice_.flip() ? heads : 0, 0.1f)});
  const Branch back = branch(width_, heads * dim);
  program_.add(Project{out, {back}});
  return back.out;
}

int RandomModel::mlp(int x) {
  const int hidden = dice_.between(1, 150);
  const Branch up = branch(hidden, width_, true), down = branch(width_, hidden);
  program_.add(Project{x, {up}});
  program_.add(Activate{up.out, up.out, Activation(dice_.between(0, 5)), std::nullopt});
  program_.add(Project{up.out, {down}});
  return down.out;
}

int RandomModel::experts(int x) {
  const int count = dice_.between(1, 5), hidden = dice_.between(1, 50), scores = buffer(count),
            out = buffer(width_);
  program_.add(
      Project{x, {{scores, {matrix(count, width_, Format::float32), sites_++, {}}, {}, {}}}});
  Experts op{out, x, scores, {}, dice_.between(1, count), dice_.flip()};
  for (int e = 0; e < count; ++e)
    op.experts.push_back({branch(hidden, width_, true), branch(width_, hidden)});
  program_.add(op);
  return out;
}

RandomModel::RandomModel(const Kernels& kernels, uint32_t seed, Format format)
    : kernels_(kernels),
      dice_(seed),
      format_(format),
      weights_(kWeightBytes),
      program_(weights_.as<uint8_t>(), kWeightBytes),
      width_(dice_.between(3, 140)) {
  const int vocabulary = dice_.between(2, 400), tokens = buffer(width_), x = buffer(width_);
  const int table = is_quantized(format) ? matrix(vocabulary, width_, Format::int8, 2)
                                         : matrix(vocabulary, width_, format);
  program_.add(Embed{tokens, table, sites_++, 1.5f});
  program_.add(AddPositions{x, tokens, matrix(kPositions + 2, width_, format), 2});
  program_.add(AddResidual{x, x, attention(norm(x, width_)), 0.7f});
  program_.add(AddResidual{x, x, experts(norm(x, width_)), 1});
  program_.add(AddResidual{x, x, attention(norm(x, width_)), 1});
  program_.add(SelectRows{{x}});
  program_.add(AddResidual{x, x, mlp(norm(x, width_)), 1});
  const int last = norm(x, width_), logits = buffer(vocabulary);
  program_.add(Project{last, {{logits, {table, sites_++, {}}, {}, {}}}});
  program_.add(Adjust{logits, logits, 1, -1e9f, 1e9f, 30});
  program_.finish(logits);
}

std::unique_ptr<Adapter> RandomModel::adapter(const Model& model, uint32_t seed) const {
  Dice dice(seed);
  std::deque<std::vector<uint8_t>> arrays;
  std::vector<PlainLora> loras;
  for (int site = 0; site < sites_; ++site) {
    if (dice.flip()) continue;
    const int rank = dice.between(1, 19);
    const Format format = Format(dice.between(0, 2));
    const auto& a = arrays.emplace_back(
        stored_as(format, dice.floats(rank * program_.sites[site].inputs, 0.2f)));
    const auto& b = arrays.emplace_back(
        stored_as(format, dice.floats(rank * program_.sites[site].outputs, 0.2f)));
    loras.push_back({site, rank, 0.5f, format, a.data(), b.data(), a.size(), b.size()});
  }
  const std::optional<Format> narrowings[] = {std::nullopt, Format::float16, Format::int8};
  return std::make_unique<Adapter>(model.program(), loras, narrowings[dice.between(0, 2)]);
}

}  // namespace qiln
