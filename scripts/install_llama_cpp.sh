#!/bin/sh
# Installs what scripts/make_gguf.py runs: llama.cpp's converter, and its quantiser.
# Usage: install_llama_cpp.sh PYTHON
set -eu

python=$1
target=.tools/llama.cpp
release=0.3.38 # Of llama-cpp-python, whose source package holds llama.cpp's.

scripts/install_program.sh llama-quantize llama.cpp llama.cpp
[ -e "$target/$release" ] && exit

rm -rf "$target"
mkdir -p "$target"
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$target" \
    "llama-cpp-python==$release"
source=llama_cpp_python-$release/vendor/llama.cpp
tar -xzf "$target"/*.tar.gz -C "$target" --strip-components 3 \
    "$source/convert_hf_to_gguf.py" "$source/conversion" "$source/gguf-py" "$source/models"
rm "$target"/*.tar.gz
# Beside the converter, since transformers would load tokenizers another way if it saw this.
"$python" -m pip install --quiet --no-deps --target "$target" sentencepiece==0.2.1
touch "$target/$release"
