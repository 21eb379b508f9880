// The firmware's side of keyword_stream.py. Interpreter is a tflite::MicroInterpreter.
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "keywords_tflite_micro_model.h"

#define MODEL(name) KEYWORDS_TFLITE_MICRO_MODEL_##name

template <typename Interpreter>
class KeywordLoop {
 public:
  explicit KeywordLoop(Interpreter& interpreter) : interpreter_(interpreter) { Reset(); }

  void Reset() {
    const int16_t initial[] = MODEL(STATE_0_INITIAL);
    const size_t count = sizeof initial / sizeof *initial;
    for (size_t i = 0; i < sizeof state_ / sizeof *state_; ++i) state_[i] = initial[i % count];
  }

  // Takes one frame of the microphone's samples. Gives the likeliest word so far, or -1.
  int Hear(const int16_t* samples) {
    auto* frame = interpreter_.input(0);
    for (size_t i = 0; i < frame->bytes / sizeof *samples; ++i) {
      const float code = roundf(samples[i] / 32768.0f / MODEL(INPUT_0_SCALE));
      frame->data.i16[i] = (int16_t)fmaxf(-32768, fminf(code + MODEL(INPUT_0_ZERO_POINT), 32767));
    }
    // The arena reuses an input's memory during a run, so the state waits outside it.
    memcpy(interpreter_.input(MODEL(STATE_0_INPUT))->data.raw, state_, sizeof state_);
    if (interpreter_.Invoke() != 0) return -1;
    memcpy(state_, interpreter_.output(MODEL(STATE_0_OUTPUT))->data.raw, sizeof state_);

    const auto* logits = interpreter_.output(0);
    int best = 0;
    for (size_t i = 1; i < logits->bytes / sizeof(int16_t); ++i) {
      if (logits->data.i16[i] > logits->data.i16[best]) best = i;
    }
    return best;
  }

 private:
  Interpreter& interpreter_;
  int16_t state_[MODEL(STATE_0_BYTES) / sizeof(int16_t)];
};
