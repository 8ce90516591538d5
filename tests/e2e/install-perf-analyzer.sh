#!/usr/bin/env bash
# Usage: install-perf-analyzer.sh FOLDER PIP. Puts NVIDIA's perf_analyzer at FOLDER/perf_analyzer.
#
# Its wheel needs glibc 2.38, which Debian 12 lacks, so it runs under the loader and libraries of conda-forge.
set -euo pipefail

prefix=$(realpath -m "$1")
micromamba create --quiet --yes --root-prefix "$prefix.mamba" --prefix "$prefix" --override-channels -c conda-forge \
  --no-deps sysroot_linux-64=2.39 'libstdcxx>=14' libgcc libzlib openssl
rm -rf "$prefix.mamba"
"$2" install --quiet --no-deps --platform manylinux_2_38_x86_64 --target "$prefix/wheel" --group perf-analyzer

libraries=$prefix/x86_64-conda-linux-gnu/sysroot/lib64
cat >"$prefix/perf_analyzer" <<SCRIPT
#!/bin/sh
exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries:$prefix/lib" \\
  "$prefix/wheel/perf_analyzer/bin/perf_analyzer" "\$@"
SCRIPT
chmod +x "$prefix/perf_analyzer"
