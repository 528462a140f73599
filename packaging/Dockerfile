# UNTESTED: this image has never been built, nor run on an NPU.
#
#   docker build -f packaging/Dockerfile -t jumar .
#   docker run --device /dev/davinci0 --device /dev/davinci_manager --device /dev/devmm_svm --device /dev/hisi_hdc \
#     -v /usr/local/Ascend/driver:/usr/local/Ascend/driver:ro -v /usr/local/dcmi:/usr/local/dcmi:ro \
#     -v ~/.cache:/root/.cache -p 127.0.0.1:8000:8000 jumar serve Qwen/Qwen3-0.6B --host 0.0.0.0 --device ascend
#
# To let other hosts in, publish the port with -p 8000:8000, and set a key with -e VLLM_API_KEY.

# Huawei's CANN image for the family at hand: its tags name the CANN version and the family (910b, a3, 310p).
ARG CANN_IMAGE=ascendai/cann:9.1.0-910b-ubuntu22.04-py3.12

# Bullseye's glibc is older than the CANN image's.
FROM rust:1.94-bullseye AS build
COPY . /src
RUN cargo install --locked --path /src/server --root /out

FROM ${CANN_IMAGE}
COPY --from=build /out/bin/jumar /usr/local/bin/
EXPOSE 8000
ENTRYPOINT ["/bin/bash", "-c", "source /usr/local/Ascend/cann/set_env.sh && { [ ! -e /usr/local/Ascend/nnal/atb/set_env.sh ] || source /usr/local/Ascend/nnal/atb/set_env.sh --cxx_abi=1; } && exec jumar \"$@\"", "jumar"]
CMD ["--help"]
