#include "api/fixture.hpp"

namespace tilehound {
namespace {

class Decoding : public OnFakeGpu {
 protected:
  Decoding() {
    for (tilehound_decoder_layer& layer : layers) {
      layer.attention_norm = layer.q = layer.k = layer.v = layer.o = at_page(1);
      layer.mlp_norm = layer.gate = layer.up = layer.down = at_page(2);
    }
  }

  std::array<tilehound_decoder_layer, 2> layers{};
  tilehound_decode_args args{.struct_size = sizeof args,
                             .type = TILEHOUND_BF16,
                             .head_size = 32,
                             .tokens = 2,
                             .hidden = 64,
                             .intermediate = 96,
                             .heads = 2,
                             .kv_heads = 1,
                             .layer_count = 2,
                             .layers = layers.data(),
                             .x = at_page(3),
                             .y = at_page(3),
                             .cursors = static_cast<tilehound_decode_cursor*>(at_page(4)),
                             .k_cache = at_page(5),
                             .v_cache = at_page(6),
                             .capacity = 10,
                             .layer_stride = 640,
                             .sequence_stride = 320};
};

TEST_F(Decoding, AStepIsOneLaunchOnEverySmAndNeedsScratch) {
  const Context context({.struct_size = sizeof(tilehound_options), .path = ""});
  ASSERT_EQ(tilehound_decode_scratch_bytes(context.get(), &args, &args.scratch_bytes), TILEHOUND_OK);
  args.scratch = at_page(7);
  EXPECT_EQ(launch_of([&] { require(tilehound_decode(context.get(), &args, nullptr)); }).blocks,
            FakeGpu::kSms);

  args.scratch_bytes -= 16;
  EXPECT_TRUE(
      refused(tilehound_decode(context.get(), &args, nullptr), TILEHOUND_BAD_ARGUMENT, "scratch_bytes"));
  args.tokens = 0;
  EXPECT_EQ(tilehound_decode(context.get(), &args, nullptr), TILEHOUND_OK);
  EXPECT_EQ(fake.launched, 1U);
}

TEST_F(Decoding, EachFaultIsNamed) {
  const auto with = [&](auto& field, auto value, tilehound_status status, std::string_view message) {
    const auto before = std::exchange(field, value);
    EXPECT_TRUE(refused(tilehound_check("decode", &args), status, message));
    field = before;
  };
  EXPECT_EQ(tilehound_check("decode", &args), TILEHOUND_OK);
  with(args.tokens, 17, TILEHOUND_UNSUPPORTED, "tokens is 17");
  with(args.layer_count, 129, TILEHOUND_UNSUPPORTED, "layer_count is 129");
  with(args.layers, nullptr, TILEHOUND_BAD_ARGUMENT, "at least one layer");
  with(args.rotary_size, 34, TILEHOUND_BAD_ARGUMENT, "rotary_size is 34");
  with(args.rotary_size, 32, TILEHOUND_BAD_ARGUMENT, "frequencies is null");
  with(args.sequence_stride, 312, TILEHOUND_BAD_ARGUMENT, "sequence_stride is 312");
  with(args.softcap, -1.0F, TILEHOUND_BAD_ARGUMENT, "softcap is -1");
  with(args.vocabulary, 5, TILEHOUND_BAD_ARGUMENT, "final_norm is null");
  with(layers[1].up, nullptr, TILEHOUND_BAD_ARGUMENT, "layer 1: up is null");
  with(layers[1].q_bias, at_page(9, 2), TILEHOUND_UNSUPPORTED, "layer 1: q_bias is not aligned");
  with(layers[1].mlp_output_norm, at_page(9), TILEHOUND_BAD_ARGUMENT, "every layer needs both");
  with(layers[0].window, -1, TILEHOUND_BAD_ARGUMENT, "layer 0: window is -1");

  args.page_table = static_cast<int32_t*>(at_page(10));
  args.page_table_stride = args.pages = 3;
  args.page_size = 16;
  args.layer_stride = 3 * (args.sequence_stride = 1024);
  args.v_cache = nullptr;
  EXPECT_EQ(tilehound_check("decode", &args), TILEHOUND_OK);
  with(args.page_size, 24, TILEHOUND_BAD_ARGUMENT, "page_size is 24");
  with(args.pages, 0, TILEHOUND_BAD_ARGUMENT, "pages is 0");
  with(args.capacity, 49, TILEHOUND_BAD_ARGUMENT, "page_table_stride is 3");
  with(args.sequence_stride, 512, TILEHOUND_BAD_ARGUMENT, "page_size * 2");
}

}  // namespace
}  // namespace tilehound
