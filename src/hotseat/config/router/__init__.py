"""The parser for the options of llama.cpp's router: a models directory, a presets file and flags."""
