"""The TFLite format: its builder, writer and reader."""
