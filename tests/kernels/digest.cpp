// Runs the kernels on seeded inputs and prints a hash of each result, for builds that Python cannot
// load here. Every array has just its size, so that a sanitizer sees any step outside it.
#include <cinttypes>
#include <cstdio>
#include <random>
#include <string>

#include "library.cpp"

using std::vector;

static std::mt19937 chance;  // The standard fixes its output, though not its distributions'.
static Team threads(2);
static const int kRows[] = {1, 2, 3, 4, 5, 6, 7, 13, 40};
constexpr int kOutputs = 45, kPanels = 2;

static vector<float> floats(int64_t count, float size = 1) {
  vector<float> values(count);
  for (float& each : values) each = int32_t(chance()) * 0x1p-31f * size;
  return values;
}

// With bit 6 clear, a byte is no part of an infinite or enormous number in any format.
static vector<uint8_t> bytes(int64_t count, int mask = 0xbf) {
  vector<uint8_t> values(count);
  for (uint8_t& each : values) each = chance() & mask;
  return values;
}

template <class T>
static void print(const std::string& name, const vector<T>& values) {
  uint64_t hash = 0xcbf29ce484222325;
  const auto* data = reinterpret_cast<const uint8_t*>(values.data());
  for (size_t i = 0; i < values.size() * sizeof(T); i++) hash = (hash ^ data[i]) * 0x100000001b3;
  if constexpr (std::is_same_v<T, float>) {  // Processors differ in the bits of a NaN.
    for (float each : values) {
      if (each != each) return void(printf("%s: NaN\n", name.c_str()));
    }
  }
  printf("%s: %016" PRIx64 "\n", name.c_str(), hash);
}

template <class T>
static vector<const T*> rows_of(const vector<T>& matrix) {
  vector<const T*> rows(kPanels * kPanel);
  for (int r = 0; r < kOutputs; r++) rows[r] = matrix.data() + r * (matrix.size() / kOutputs);
  return rows;
}

struct Layer : Linear {
  vector<char> memory;
  vector<float> arrays[4];

  Layer(int64_t width, Form kind, int64_t its_codes = 0, int64_t its_scaling = 0) : Linear() {
    inputs = width, outputs = kOutputs, form = kind;
    codes = its_codes, scaling = its_scaling, blocks_per_scale = its_scaling >= kFloats ? 2 : 1;
    int64_t size = panel_bytes();
    if (kind == kCoded) {
      with_codes(*this, [&](auto c) { size = CodedPanels<decltype(c)>{*this}.panel_bytes; });
    }
    memory.resize(kPanels * size);
    panels = memory.data();
  }

  float* add(int index, int64_t count) { return (arrays[index] = floats(count)).data(); }

  void run(const std::string& name) {
    const vector<int32_t> ids = {0, 17, kOutputs - 1};
    vector<float> embedded(ids.size() * inputs);
    tl_embed(&threads, this, ids.data(), ids.size(), embedded.data());
    print(name + " rows", embedded);
    for (int rows : kRows) {
      const auto x = floats(rows * inputs), residual = floats(rows * outputs);
      vector<float> out(rows * outputs);
      tl_linear(&threads, this, x.data(), rows, rows % 5, residual.data(), out.data());
      print(name + " by " + std::to_string(rows), out);
    }
  }
};

static void run_floats() {
  constexpr int64_t kInputs = 333;
  const auto weights = floats(kOutputs * kInputs);
  const auto pack = [](Layer& layer, const auto& matrix) {
    tl_pack(&threads, &layer, reinterpret_cast<const char* const*>(rows_of(matrix).data()));
  };
  Layer wide(kInputs, kFloat32);
  pack(wide, weights);
  wide.run("float32");
  for (Form form : {kFloat16, kBfloat16, kFloat8}) {
    Layer layer(kInputs, form);
    pack(layer, bytes(kOutputs * kInputs * layer.weight_bytes()));
    if (form == kFloat8) layer.scales = layer.add(0, kPanels * layer.groups() * kPanel);
    layer.run("form " + std::to_string(form));
  }
  Layer int8(kInputs, kInt8);
  int8.scales = int8.add(0, kPanels * int8.groups() * kPanel);
  int8.centre = int8.add(1, int8.depth()), int8.spread = int8.add(2, int8.depth());
  int8.lengths = int8.add(3, kPanels * 2);
  tl_quantise(&threads, &wide, &int8);
  int8.run("int8");
  for (Codes codes : {kFourBits, kFiveBits, kSixBits}) {
    Layer layer(kInputs, kCoded, codes, kNested);
    layer.spread = layer.add(0, layer.depth());
    tl_round_to_codes(&threads, &wide, &layer, floats(3 * kInputs).data(), 3);
    print("rounded to " + std::to_string(codes), layer.memory);
    layer.run("rounded to " + std::to_string(codes));
  }
}

static void run_quantised() {
  const struct {
    Codes codes;
    Scaling scaling;
    int inputs, row_bytes;
  } types[] = {{kFourBits, kHalves, 288, 162},          {kFromZero, kHalvesAndMinima, 288, 180},
               {kFiveBits, kHalves, 288, 198},          {kFiveBits, kHalvesAndMinima, 288, 216},
               {kEightBits, kHalves, 288, 306},         {kFromZero, kNestedAndMinima, 512, 288},
               {kFiveBits, kNestedAndMinima, 512, 352}, {kSixBits, kNested, 512, 420},
               {kNonlinear, kHalves, 288, 162},         {kNonlinear, kNested, 512, 272},
               {kFloat4, kPowers, 288, 153}};
  for (int type = kQ4_0; type <= kMXFP4; type++) {
    Layer layer(types[type].inputs, kCoded, types[type].codes, types[type].scaling);
    const auto blocks = bytes(kOutputs * types[type].row_bytes);
    tl_pack_blocks(&threads, &layer, type, rows_of(blocks).data());
    layer.run("block type " + std::to_string(type));
  }
  for (Codes codes : {kFromZero, kEightBits}) {
    Layer layer(333, kCoded, codes, kFloatsAndZeros);
    vector<int32_t> order(333);
    for (int k = 0; k < 333; k++) order[k] = k * 5 % 333;
    layer.order = order.data();
    const int mask = codes == kEightBits ? 255 : 15;
    const auto values = bytes(kOutputs * 333, mask), zeros = bytes(kOutputs * 6, mask);
    const auto scales = floats(kOutputs * 6);
    tl_pack_groups(&threads, &layer, 64, rows_of(values).data(), rows_of(scales).data(),
                   rows_of(zeros).data());
    layer.run("groups " + std::to_string(codes));
  }
}

static void run_attention(bool halves, int64_t window, bool causal = true) {
  constexpr int kBlocks = 21, kHeads = 2, kDim = 40, kStride = 2 * kBlock * 48;
  vector<char> cache(kBlocks * kStride * (halves ? 2 : 4));
  const auto sinks = floats(kHeads, 5);
  const Attention layer{cache.data(), kStride, 0,      1, kHeads, 1, kDim,
                        window,       0.2,     halves, 0, window ? sinks.data() : nullptr,
                        causal};
  vector<int32_t> blocks(kBlocks);
  for (int b = 0; b < kBlocks; b++) blocks[b] = b * 8 % kBlocks;
  int32_t done = 0;
  for (int32_t count : {290, 1, 2, 43}) {
    if (!causal) done = 0;  // An encoder's sequences are whole.
    vector<int32_t> positions(count);
    for (int32_t& position : positions) position = done++;
    auto qkv = floats(count * layer.qkv_width(), 3);
    qkv.back() = 1e6f, qkv[qkv.size() - 2] = 3e-7f;  // Too large and very small for a half.
    const int32_t starts[] = {0, count};
    vector<float> out(count * kHeads * kDim);
    tl_attention(&threads, &layer, qkv.data(), positions.data(), starts, blocks.data(), 1, kBlocks,
                 out.data());
    print("attention " + std::to_string(window + halves) + " to " + std::to_string(done), out);
  }
  print("cache", cache);
}

static void run_experts() {
  constexpr int kCount = 3, kTokens = 9;
  vector<Layer> layers;
  layers.reserve(2 * kCount);
  for (int i = 0; i < 2 * kCount; i++) {
    const auto weights = floats(kOutputs * kOutputs, 2);
    tl_pack(&threads, &layers.emplace_back(kOutputs, kFloat32), (const char**)rows_of(weights).data());
  }
  vector<Expert> each;
  for (int e = 0; e < kCount; e++) each.push_back({&layers[e], &layers[kCount + e], &layers[e]});
  const auto x = floats(kTokens * kOutputs), scores = floats(kTokens * kCount, 3);
  const Experts layer{each.data(), kCount, 2, kClampedSilu, false, x.data()};
  vector<float> out(x.size());
  tl_experts(&threads, &layer, x.data(), kTokens, scores.data(), x.data(), out.data());
  tl_multiply(&threads, out.data(), kTokens, kOutputs, x.data(), kOutputs, kSigmoid);
  tl_soft_cap(&threads, out.data(), kTokens, kOutputs, 30);
  print("experts", out);
}

static void run_delta_net() {
  constexpr int kHeads = 2, kKeyDim = 20, kValueDim = 37, kTokens = 50, kUnit = 20 * 64 + 3 * 77;
  vector<float> cache(3 * kHeads * kUnit), out(kTokens * kHeads * kValueDim);
  const auto taps = floats(4 * 114), bias = floats(kHeads), qkv = floats(kTokens * 114, 3);
  const auto gates = floats(kTokens * 2 * kHeads, 30);
  const float rates[] = {-0.01f, -2};
  const StateSlot slot{cache.data(), kHeads * kUnit, kHeads, kUnit, 0, kHeads};
  const DeltaNet layer{slot, 1, kKeyDim, kValueDim, 4, kSilu, 0, taps.data(), rates, bias.data()};
  const int32_t table[] = {0, 40, -1, 0, -1, 40, 41, 0, 1, -1, 41, 50, 1, -1, 2};
  tl_delta_net(&threads, &layer, table, 3, 5, qkv.data(), gates.data(), out.data());
  const int32_t redone[] = {0, 4, 1, 1, 2};
  tl_delta_net(&threads, &layer, redone, 1, 5, nullptr, nullptr, nullptr);
  print("delta net", out);
  print("states", cache);
  tl_delay(&threads, &slot, table, 3, 5, kHeads * kValueDim, 40, qkv.data(), out.data());
  print("delay", out);
}

static void run_rows() {
  constexpr int kWide = 1003;
  const auto x = floats(3 * kWide, 9), weight = floats(kWide);
  vector<float> out(x.size()), best(3 * 20);
  tl_layer_norm(&threads, x.data(), 3, kWide, weight.data(), weight.data(), 1e-5f, out.data());
  print("layer norm", out);
  tl_rms_norm(&threads, x.data(), 3, kWide, weight.data(), 1e-5f, out.data());
  print("RMS norm", out);
  tl_log_softmax(&threads, x.data(), 3, kWide, out.data());
  print("log softmax", out);
  vector<int32_t> ids(best.size());
  tl_top_k(&threads, x.data(), 3, kWide, 20, ids.data(), best.data());
  print("top k", ids);
  const struct __attribute__((packed)) {
    Penalties amounts;
    int32_t token;
    double bias;
  } row{{ids.data(), int32_t(ids.size()), 1, 7, 1.3f, 0.1, 0.7}, kWide - 1, -2.1};
  const Penalties* penalties[] = {&row.amounts, nullptr, &row.amounts};
  tl_penalise(&threads, out.data(), 3, kWide, penalties);
  print("penalties", out);
}

template <class Dots>
static const char* name_of(Dots) {
  return __PRETTY_FUNCTION__;
}

int main() {
  with_dots<FourBits>([](auto dots) { fprintf(stderr, "%s\n", name_of(dots)); });
  run_floats();
  run_quantised();
  for (bool halves : {false, true}) {
    for (int64_t window : {0, 100}) run_attention(halves, window);
    run_attention(halves, 0, false);
  }
  run_experts();
  run_delta_net();
  run_rows();
}
