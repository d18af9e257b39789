#include "selftest/random_model.h"

#include <deque>

#include "rotated_packing.h"
#include "scalar.h"
#include "selftest/random_blocks.h"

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

Field list(const char* name, const std::vector<float>& values) {
  Field::Items items;
  for (double value : values) items.push_back({"", value});
  return {name, items};
}

Field whole(const char* name, int64_t value) { return {name, value}; }
Field record(const char* name, Field::Items fields) { return {name, fields}; }

}  // namespace

std::vector<float> Dice::floats(size_t count, float reach) {
  std::vector<float> values(count);
  for (float& value : values) value = between(-1000000, 1000000) * 1e-6f * reach;
  return values;
}

std::vector<int32_t> Dice::numbers(size_t count, int highest) {
  std::vector<int32_t> values(count);
  for (int32_t& value : values) value = between(0, highest);
  return values;
}

std::set<std::string> RandomModel::kinds_added;

// clang-format off
void RandomModel::declare(const char* kind, Field::Items fields) {
  program_.add(kind, record("", fields));
  kinds_added.insert(kind);
}

int RandomModel::buffer(int width) {
  declare("Buffer", {whole("width", width)});
  return program_.widths.size() - 1;
}

int RandomModel::matrix(int outputs, int inputs, Format format, int terms) {
  const Format plain_format = is_quantized(format) ? Format::float32 : format;
  const std::vector<uint8_t> plain =
      stored_as(plain_format, dice_.floats(size_t(outputs) * inputs, 0.3f));
  const size_t offset = used_, bytes = group_bytes(format, inputs);
  const PlainMatrix source{plain.data(), plain_format, size_t(outputs), size_t(inputs), nullptr};
  const int rank = is_rotated(format) && dice_.flip() ? dice_.between(1, 9) : 0;
  // Drawn first: the order in which a call's arguments are evaluated differs between machines.
  const std::vector<float> gains = dice_.floats(inputs, 2);
  const RotatedPacker packer(kernels_, gains, dice_.floats(rank * round_up(inputs, kBlock), 1));
  for (size_t group = 0; group < steps_in(outputs, kGroup); ++group, used_ += bytes) {
    require(used_ + bytes <= kWeightBytes, "the weights do not fit");
    uint8_t* const out = weights_.as<uint8_t>() + used_;
    if (is_from_checkpoint(format)) fill_random_blocks(format, inputs, dice_, out);
    else require(is_rotated(format) ? packer.pack(source, group, format, out)
                                    : pack_group(kernels_, source, group, format, out),
                 "packing failed");
  }
  const size_t book = used_, book_bytes = codebook_bytes(format);
  require((used_ += book_bytes) <= kWeightBytes, "the weights do not fit");
  if (book_bytes) fill_random_codebook(format, dice_, weights_.as<uint8_t>() + book);
  std::vector<float> order(is_from_checkpoint(format) && dice_.flip() ? inputs : 0);
  for (size_t i = 0; i < order.size(); ++i) {
    order[i] = i;
    std::swap(order[i], order[dice_.between(0, i)]);
  }
  const std::vector<float> mean_row = dice_.floats(format == Format::q8_split ? inputs : 0, 0.1f);
  declare("Matrix", {whole("offset", offset), whole("outputs", outputs),
      whole("inputs", inputs), whole("terms", terms),
      {"format", std::string(names_of(format)[int(format)])},
      record("codebook", {whole("offset", book), whole("size", book_bytes)}),
      list("column_order", order), list("mean_row", mean_row),
      list("column_scales", dice_.floats(terms == 2 || is_rotated(format) ? inputs : 0, 2))});
  return program_.matrices.size() - 1;
}

int RandomModel::add(const char* kind, int out, Field::Items fields) {
  fields.push_back(whole("out", out));
  declare(kind, fields);
  return out;
}

// Now and then in another format than its neighbours.
Field RandomModel::projection(const char* name, int outputs, int inputs) {
  const Format format = dice_.between(0, 4) ? format_ : dice_.member<Format>();
  return record(name, {whole("matrix", matrix(outputs, inputs, format)), whole("site", sites_++),
      list("bias", dice_.floats(dice_.flip() ? outputs : 0, 0.5f))});
}

Field RandomModel::activation() {
  return {"kind", std::string(names_of(Activation{})[int(dice_.member<Activation>())])};
}

Field RandomModel::branch(int out, int inputs, bool gated) {
  const int outputs = program_.widths[out];
  Field::Items fields{whole("out", out), projection("first", outputs, inputs)};
  if (gated) fields.insert(fields.end(), {activation(), projection("second", outputs, inputs)});
  return record("", fields);
}

void RandomModel::project(int x, Field::Items branches) {
  declare("Project", {whole("x", x), record("branches", branches)});
}

int RandomModel::norm(int x, int size) {
  return add("Norm", buffer(program_.widths[x]), {whole("x", x),
      list("gain", dice_.floats(size, 1.5f)),
      list("bias", dice_.floats(dice_.flip() ? size : 0, 0.5f)), {"eps", 1e-5},
      {"centered", dice_.flip()}});
}

int RandomModel::attention(int x, int axes, Field::Items rules) {
  const bool crowd = dice_.between(0, 5) == 0;  // more heads on one KV head than a tile has rows
  const int kv_heads = crowd ? 1 : dice_.between(1, 3),
            heads = crowd ? 51 : kv_heads * dice_.between(1, 5);
  const int dim = dice_.between(2, crowd ? 7 : 70);
  const int raw = buffer(heads * dim), k = buffer(kv_heads * dim), v = buffer(kv_heads * dim);
  project(x, {branch(raw, width_), branch(k, width_), branch(v, width_)});
  const int q = norm(raw, dim), rotation = program_.rotations.size();
  const int runs = dim % 4 ? 1 : 2, pairs = runs > 1 ? dim / 2 : dice_.between(1, dim / 2);
  Field::Items axis_of_each;
  for (int pair = 0; pair < pairs; ++pair) axis_of_each.push_back(whole("", pair % axes));
  declare("Rotation", {list("frequencies", dice_.floats(pairs, 1)),
      {"scale", 1.1}, record("axes", axis_of_each), whole("shift", dice_.between(0, 1))});
  const Field interleaved{"interleaved", dice_.flip()};
  for (int turned : {q, k})
    add("Rope", turned, {whole("x", turned), whole("rotation", rotation),
        whole("head_dim", dim), whole("runs", runs), interleaved});
  add("ScaleByPosition", q, {whole("x", q), {"beta", 0.1}, whole("period", 50)});
  add("Adjust", v, {whole("x", v), {"scale", 0.9}, list("bounds", {-2, 3})});
  const bool any_rules = rules.empty();
  if (any_rules)
    rules = {whole("window", dice_.flip() ? kMaxPosition : dice_.between(1, 200)),
        {"soft_cap", dice_.flip() ? 5.0 : 0.0}, {"alibi_gain", 0.5},
        {"alibi_bfloat16", dice_.flip()}, list("sinks", dice_.floats(dice_.flip() ? heads : 0, 2)),
        list("alibi_slopes", dice_.floats(dice_.flip() ? heads : 0, 0.1f)),
        {"two_way_spans", dice_.flip()}};
  if (any_rules && dice_.flip()) rules.push_back(list("relative_bias", dice_.floats(heads * 41, 1)));
  rules.insert(rules.end(), {whole("q", q), whole("k", k), whole("v", v), whole("heads", heads),
      whole("kv_heads", kv_heads), whole("head_dim", dim), {"scale", 0.3}});
  const int out = add("Attention", buffer(heads * dim), rules);
  const int back = buffer(width_);
  project(out, {branch(back, heads * dim)});
  return back;
}

// So few groups are chosen that whole pages and ranges are skipped.
int RandomModel::sparse_attention(int x) {
  const int dim = 2 * dice_.between(1, 20), q = buffer(dice_.between(1, 4) * dim), k = buffer(dim);
  const int count = dice_.between(1, 6);
  const Field group = whole("group", dice_.between(1, 5));
  project(x, {branch(q, width_), branch(k, width_)});
  const int chosen = add("ChooseGroups", buffer(count), {whole("q", q), whole("k", k), group,
      whole("count", count), whole("layer", program_.kv_layers.size())});
  return attention(x, 1, {whole("chosen", chosen), group});
}

int RandomModel::cross_attention(int x, bool aligned) {
  const int width = source_heads_ * source_dim_, q = buffer(width), back = buffer(width_);
  project(x, {branch(q, width_)});
  Field::Items fields{whole("q", q), whole("heads", source_heads_), whole("head_dim", source_dim_),
      whole("layer", 0), {"scale", 0.2}};
  if (aligned)
    fields.insert(fields.end(), {record("aligned", {whole("", source_heads_ - 1)}),
        whole("source_length", kAlignedLength)});
  const int mixed = add("CrossAttention", buffer(width), fields);
  project(mixed, {branch(back, width)});
  return back;
}

int RandomModel::streams(int x) {
  const int count = dice_.between(1, 4), width = count * width_, keys = buffer(width);
  const Field several = whole("count", count);
  project(x, {branch(keys, width_)});
  const int all = add("Repeat", buffer(width), {whole("x", x), several});
  const int gate = add("Agreement", buffer(count), {whole("q", all), whole("k", keys), several});
  add("Gate", all, {whole("x", all), whole("gate", gate)});
  add("Tanh", keys, {whole("x", keys)});
  add("Multiply", all, {whole("x", all), whole("factor", keys)});
  return add("MeanOfStreams", buffer(width_), {whole("x", all), several});
}

// A convolution of two taps gives each token the number of the one before it.
int RandomModel::ngrams(int vocabulary) {
  const int own = add("TokenNumber", buffer(1), {});
  const int before = add("Convolve", buffer(1), {whole("x", own), list("weight", {1, 0})});
  const int both = add("JoinColumns", buffer(2), {whole("x", own), whole("y", before)});
  const int width = dice_.between(1, 40), back = buffer(width_);
  const int rows = add("EmbedNgrams", buffer(2 * width), {whole("x", both),
      whole("separator", dice_.between(0, vocabulary - 1)),
      record("multipliers", {whole("", 0x5851f42d4c957f2d), whole("", 0x14057b7ef767814f)}),
      record("sizes", {whole("", 37), whole("", 41)}),
      record("offsets", {whole("", 0), whole("", 37)}),
      record("shards", {whole("", matrix(45, width, format_)),
          whole("", matrix(33, width, format_))})});
  project(rows, {branch(back, 2 * width)});
  return back;
}

int RandomModel::latent_attention(int x) {
  const int heads = dice_.between(1, 7), rank = dice_.between(1, 70), rotary = dice_.between(1, 40);
  const int inner = dice_.between(1, 40), raw = buffer(heads * inner), latent = buffer(rank),
            q_rotary = buffer(heads * rotary), k_rotary = buffer(rotary), back = buffer(width_);
  project(x, {branch(raw, width_), branch(latent, width_), branch(q_rotary, width_),
      branch(k_rotary, width_)});
  const auto by_head = [&](int from, int outputs) {
    Field::Items each;
    for (int head = 0; head < heads; ++head)
      each.push_back(projection("", outputs, program_.widths[from] / heads));
    return add("LinearByHead", buffer(heads * outputs),
        {whole("x", from), record("projections", each)});
  };
  const int q = by_head(raw, rank);
  const int mixed = add("LatentAttention", buffer(heads * rank), {whole("q", q),
      whole("q_rotary", q_rotary), whole("latent", latent), whole("k_rotary", k_rotary),
      whole("layer", program_.kv_layers.size()), whole("heads", heads), {"scale", 0.1}});
  const int values = by_head(mixed, inner);
  project(values, {branch(back, heads * inner)});
  return back;
}

int RandomModel::recurrent(int x) {
  const int groups = dice_.between(1, 2), heads = groups * dice_.between(1, 3);
  const int key_dim = dice_.between(1, 40), value_dim = dice_.between(1, 70);
  const int q = buffer(groups * key_dim), k = buffer(groups * key_dim), a = buffer(heads),
            b = buffer(heads), raw = buffer(heads * value_dim), back = buffer(width_);
  project(x, {branch(q, width_), branch(k, width_), branch(a, width_), branch(b, width_),
      branch(raw, width_)});
  const int v = add("Convolve", buffer(heads * value_dim), {whole("x", raw), activation(),
      list("weight", dice_.floats(heads * value_dim * dice_.between(1, 7), 0.3f))});
  Field::Items fields{list("a_log", dice_.floats(heads, 3)), list("dt_bias", dice_.floats(heads, 2))};
  const bool delta = dice_.flip();
  if (delta)
    fields.insert(fields.end(), {whole("q", q), whole("k", k), whole("v", v), whole("a", a),
        whole("b", b), whole("key_heads", groups), whole("value_heads", heads),
        whole("key_dim", key_dim), whole("value_dim", value_dim)});
  else
    fields.insert(fields.end(), {whole("c", q), whole("b", k), whole("x", v), whole("dt", a),
        whole("groups", groups), whole("heads", heads), whole("state_size", key_dim),
        whole("head_dim", value_dim), list("d", dice_.floats(heads, 1))});
  const int out = add(delta ? "DeltaRule" : "Mamba2", buffer(heads * value_dim), fields);
  add("Gate", out, {whole("x", out), whole("gate", dice_.flip() ? b : raw)});
  add("UnitLength", out, {whole("x", out)});
  project(out, {branch(back, heads * value_dim)});
  return back;
}

int RandomModel::mlp(int x) {
  const int hidden = dice_.between(1, 150), up = buffer(hidden), down = buffer(width_);
  project(x, {branch(up, width_, true)});
  if (dice_.flip()) add("Activate", up, {whole("x", up), activation()});
  project(up, {branch(down, hidden)});
  return down;
}

int RandomModel::experts(int x) {
  const int groups = dice_.between(1, 2), each = dice_.between(groups, 5 / groups + 1);
  const int count = groups * each, hidden = dice_.between(1, 50), scores = buffer(count);
  project(x, {branch(scores, width_)});
  Field::Items experts;
  for (int e = 0; e < count; ++e)
    experts.push_back(
        record("", {projection("gate", hidden, width_), projection("up", hidden, width_),
            projection("down", width_, hidden)}));
  return add("Experts", buffer(width_), {whole("x", x), whole("scores", scores),
      record("experts", experts), activation(), whole("top_k", dice_.between(1, each)),
      whole("groups", groups), whole("group_best", dice_.between(1, 2)),
      {"renormalize", dice_.flip()}});
}

void RandomModel::join(int x, int branch, double scale) {
  add("AddResidual", x, {whole("x", x), whole("branch", branch), {"scale", scale}});
}

RandomModel::RandomModel(const Kernels& kernels, uint32_t seed, Format format, Kind kind)
    : kernels_(kernels),
      dice_(seed),
      format_(format),
      weights_(kWeightBytes),
      program_(weights_.as<uint8_t>(), kWeightBytes),
      width_(dice_.between(3, 140)),
      source_heads_(dice_.between(1, 3)),
      source_dim_(dice_.between(1, 70)) {
  if (kind == Kind::tower) build_tower();
  else build_decoder();
}

// A row's steps and bins are halved by a dense layer, and then go through a depthwise one.
int RandomModel::convolutions(int x) {
  const int bins = dice_.between(1, 6), groups = dice_.between(1, 2), each = dice_.between(1, 40);
  const int taps = dice_.between(1, 5), bin_taps = dice_.flip() ? 3 : 1, channels = groups * each;
  const int signal = buffer(2 * bins * 6), width = (bins + 1) / 2 * channels;
  project(x, {branch(signal, width_)});
  Field::Items matrices;
  while (int(matrices.size()) < groups)
    matrices.push_back(projection("", each, taps * bin_taps * 6 / groups));
  const Field::Items shape{whole("taps", taps), whole("bin_taps", bin_taps), {"eps", 1e-5},
      whole("before", taps / 2), whole("after", (taps - 1) / 2), activation()};
  Field::Items dense{whole("stride", 2), record("groups", matrices), {"over_time", dice_.flip()},
      list("gain", dice_.floats(channels, 2)), list("shift", dice_.floats(channels, 1))};
  Field::Items depthwise{whole("stride", 1),
      list("by_channel", dice_.floats((taps * bin_taps + 1) * channels, 0.5f))};
  for (Field::Items* layer : {&dense, &depthwise})
    layer->insert(layer->end(), shape.begin(), shape.end());
  const int made = add("Convolutions", buffer(width), {whole("x", signal), whole("steps", 2),
      whole("bins", bins), whole("skip", 0),
      record("layers", {record("", dense), record("", depthwise)})});
  const int out = buffer(width_);
  project(made, {branch(out, width)});
  return out;
}

int RandomModel::relative_attention(int x) {
  const int heads = dice_.between(1, 3), width = heads * dice_.between(1, 40);
  const int rows = 2 * dice_.between(0, 60) + 1, q = buffer(width), k = buffer(width);
  project(x, {branch(q, width_), branch(k, width_)});
  const int mixed = buffer(width), out = buffer(width_);
  Field::Items buckets;
  for (int i = 0; i < 2 * rows - 1; ++i) buckets.push_back(whole("", i / 2));
  add("RelativeAttention", mixed, {whole("q", q), whole("k", k), whole("v", q), {"scale", 0.2},
      whole("heads", heads), whole("table", matrix(rows, 20, Format::float32)),
      projection("keys", width, 20), projection("queries", width, 20),
      list("position_bias", dice_.floats(width, 1)), record("buckets", buckets)});
  project(mixed, {branch(out, width)});
  return out;
}

void RandomModel::build_tower() {
  const int size = dice_.between(1, 100), patches = buffer(size), x = buffer(width_);
  add("TakeRows", patches, {whole("size", size)});
  const int before = dice_.between(0, size), after = dice_.between(0, size);
  const int unfolded = add("Unfold", buffer(before + size + after),
      {whole("x", patches), whole("before", before), whole("after", after)});
  project(unfolded, {branch(x, before + size + after)});
  add("AddTokenTypes", x, {whole("x", x), list("table", dice_.floats(2 * width_, 1))});
  add("Scale", x, {whole("x", x), list("weight", dice_.floats(width_, 2)),
      list("bias", dice_.floats(width_, 1))});
  add("AddTableRows", x, {whole("x", x), whole("matrix", matrix(50, width_, Format::bfloat16)),
      whole("taps", dice_.between(1, 4))});
  join(x, convolutions(x));
  join(x, relative_attention(norm(x, width_)));
  const bool segments_in_shorts = dice_.flip();
  for (bool segments : {false, true})
    join(x, attention(norm(x, width_), 2, {{"causal", false}, {"within_segments", segments},
        {"in_shorts", segments == segments_in_shorts}}));
  join(x, mlp(norm(x, width_)));
  const int last = norm(x, width_), source_width = source_heads_ * source_dim_;
  const int k = buffer(source_width), v = buffer(source_width);
  project(last, {branch(k, width_), branch(v, width_)});
  declare("GiveKv", {whole("k", k), whole("v", v), whole("heads", source_heads_),
      whole("head_dim", source_dim_)});
  const int count = dice_.between(1, 4), kind = dice_.between(0, 4);
  const char* kinds[] = {"join", "interleave", "mean", "mean", "max"};
  const int width = kind < 2 ? count * width_ : width_, merged = buffer(width), out = buffer(37);
  Field::Items fields{whole("x", x), {"kind", std::string(kinds[kind])}};
  if (kind < 3) fields.push_back(whole("count", count));
  add(kind < 3 ? "MergeRows" : "Pool", merged, fields);
  declare("SideOutput", {whole("x", merged)});
  project(merged, {branch(out, width)});
  program_.finish(out);
}

void RandomModel::build_decoder() {
  const int vocabulary = dice_.between(format_ == Format::q8_split ? 200 : 2, 400);
  const int tokens = buffer(width_), x = buffer(width_);
  const Field table =
      whole("matrix", is_quantized(format_) && !is_rotated(format_)
                          ? matrix(vocabulary, width_, Format::int8, 2)
                          : matrix(vocabulary, width_, format_));
  add("Embed", tokens, {table, whole("site", sites_++), {"scale", 1.5},
      whole("masked_token", dice_.between(-1, 1))});
  for (int part : {0, 1})
    add("TakeRows", tokens, {whole("x", tokens), whole("size", width_), whole("part", part)});
  add("AddPositions", x, {whole("x", tokens),
      whole("matrix", matrix(kPositions + 2, width_, format_)), whole("offset", 2)});
  const bool aligned = dice_.flip();  // a model has that output or gives its states
  join(x, ngrams(vocabulary));
  join(x, attention(norm(x, width_), 1), 0.7);
  join(x, streams(norm(x, width_)));
  join(x, sparse_attention(norm(x, width_)));
  join(x, cross_attention(norm(x, width_), aligned));
  join(x, recurrent(norm(x, width_)));
  join(x, experts(norm(x, width_)));
  join(x, latent_attention(norm(x, width_)));
  join(x, attention(norm(x, width_), 1));
  declare("SelectRows", {record("buffers", {whole("", x)})});
  join(x, mlp(norm(x, width_)));
  const int last = norm(x, width_), logits = buffer(vocabulary);
  if (!aligned) declare("GiveStates", {whole("x", last)});
  project(last,
          {record("", {whole("out", logits), record("first", {table, whole("site", sites_++)})})});
  add("Adjust", logits, {whole("x", logits), {"soft_cap", 30.0}});
  program_.finish(logits);
}
// clang-format on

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
