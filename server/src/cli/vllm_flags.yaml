# Every flag of `vllm serve` in vLLM 0.36.0, and what becomes of it. docs/launch-lines.md shows the same tables.
#
# A group lists its flags by what follows them: nothing (`switches`), one word (`values`), or several (`lists`).
# A `former` group holds flags that vLLM has dropped and that launch lines still have.

# Each is declared with the setting that it controls.
ours: [additional-config, allow-credentials, allowed-headers, allowed-local-media-path, allowed-media-domains,
  allowed-methods, allowed-origins, api-key, async-scheduling, block-size, chat-template, compilation-config, config,
  convert, cudagraph-capture-sizes, data-parallel-address, data-parallel-rank, data-parallel-rpc-port,
  data-parallel-size, data-parallel-size-local, data-parallel-start-rank, default-chat-template-kwargs,
  device-memory-utilization, disable-log-stats, download-dir, dtype, enable-expert-parallel, enable-force-include-usage,
  enable-log-requests, enable-lora, enable-prefix-caching, enable-prompt-tokens-details, enable-ssl-refresh,
  enforce-eager, generation-config, gpu-memory-utilization, headless, hf-overrides, hf-token, host,
  kv-cache-memory-bytes, kv-offloading-size, kv-transfer-config, language-model-only, limit-mm-per-prompt, load-format,
  log-level, long-prefill-token-threshold, lora-dtype, lora-modules, lora-target-modules, master-addr, master-port,
  max-cpu-loras, max-logprobs, max-lora-rank, max-loras, max-model-len, max-num-batched-tokens, max-num-queued-reqs,
  max-num-seqs, media-io-kwargs, mm-processor-cache-gb, mm-processor-kwargs, model, nnodes, node-rank,
  num-gpu-blocks-override, override-generation-config, pipeline-parallel-size, pooler-config, port, quantization,
  reasoning-parser, return-tokens-as-token-ids, revision, runner, scheduling-policy, seed, served-model-name,
  shutdown-timeout, spec-method, spec-model, spec-tokens, speculative-config, ssl-ca-certs, ssl-cert-reqs, ssl-certfile,
  ssl-ciphers, ssl-keyfile, sse-keep-alive-interval, tensor-parallel-size, tokenizer, tool-call-parser,
  trust-request-chat-template]

# Ignoring one of these would change a result or open a door, so it ends the start. It is taken if it is neutral: a
# switch that is off, or a value that is empty, None, or one of `unless`. Where a group has `members`, only these
# members of the JSON value count.
refused:
  - why: pictures are encoded by the server that computes their prompt
    switches: [mm-encoder-only]
    values: [ec-transfer-config]
  - why: for a port on each replica, start each with its own --data-parallel-rank
    switches: [data-parallel-hybrid-lb, data-parallel-multi-port-external-lb]
  - why: ASCEND_RT_VISIBLE_DEVICES chooses the NPUs
    values: [device-ids]
  - why: tokens are generated one after another, each from those before it
    values: [diffusion-config]
  - why: attention is always causal
    values: [attention-config]
    members: [use_non_causal]
  - why: the config is the config.json of the checkpoint, which --hf-overrides changes
    values: [hf-config-path]
  - why: only the config.json of transformers is read
    values: [config-format]
    unless: [auto, hf]
  - why: the tokenizer has the revision of the model, so download another and give its folder to --tokenizer
    values: [tokenizer-revision]
  - why: --quantization names the schemes that can be applied while loading
    values: [quantization-config]
  - why: adapters cannot change routed experts, the embedding, a head or a vision tower, so merge such an adapter
    switches: [enable-lora-embedding-modules, enable-mixed-moe-lora-format, enable-moe-shared-loras,
      enable-tower-connector-lora]
    values: [max-expert-lora-rank, max-lora-cls-labels]
  - why: only the model that a request names chooses its adapter
    values: [default-mm-loras]
  - why: adapters are split over ranks as their matrices are, and one recording serves any number of them
    switches: [fully-sharded-loras, specialize-active-lora]
  - why: the sums of an adapter are always taken in a fixed order
    values: [lora-split-k-reduction]
    unless: [kernel]
  - why: the weights never change while the server runs
    values: [weight-transfer-config]
  - why: Python code cannot be loaded into the server
    values: [io-processor-plugin, middleware, model-class-overrides, reasoning-parser-plugin, tool-parser-plugin,
      worker-extension-cls]
    lists: [logits-processors]
  - why: the workers are not Python classes
    values: [worker-cls]
    unless: [auto, vllm_ascend.worker.worker.NPUWorker]
  - why: log-probabilities are always those of the raw logits
    values: [logprobs-mode]
    unless: [raw_logprobs]
  - why: only a request can rule tokens out, with logit_bias, bad_words or allowed_token_ids
    lists: [masked-token-ids]
  - why: replies are not watermarked
    values: [watermark-config]
  - why: a request cannot dictate the tokens of its reply
    switches: [enable-trace-replay]
  - why: replies carry neither the chosen experts nor the sampling masks
    switches: [enable-return-routed-experts, return-sampling-mask]
    values: [aux-output-config]
  - why: the role of a reply is always assistant
    values: [response-role]
    unless: [assistant]
  - why: the template gets the reasoning_effort of a request as it is
    values: [reasoning-effort-map]
  - why: the template always gets the tools of a request
    switches: [exclude-tools-when-tool-choice-none]
  - why: only a request can force a call to follow its schema, with tool_choice
    values: [tool-strict-level]
    unless: [auto]
  - why: the server speaks only HTTP, on a TCP port
    switches: [grpc, tokens-only]
    values: [grpc-port, uds]

# Each is taken, with a line in the log that says why it has no effect.
harmless:
  - why: no code from a checkpoint is ever run
    switches: [trust-remote-code]
    values: [code-revision, model-impl]
  - why: the model's tokenizer is always loaded, and in one way
    switches: [skip-tokenizer-init]
    values: [tokenizer-mode]
  - why: the config of the checkpoint decides how it is quantised and how far it attends
    switches: [allow-deprecated-quantization, disable-sliding-window]
  - why: each rank reads its own slice of the safetensors files, ahead of its use
    switches: [enable-ep-weight-filter, release-weight-page-cache, shuffle-safetensors-files, use-tqdm-on-load]
    values: [max-parallel-loading-workers, model-loader-extra-config, model-share-config, pt-load-map-location,
      safetensors-load-strategy, safetensors-prefetch-block-size, safetensors-prefetch-num-threads]
    lists: [ignore-patterns]
  - why: a picture is always cut into chunks where that helps, and stands where its message has it
    switches: [disable-chunked-mm-input, interleave-mm-strings]
  - why: a request may always set mm_processor_kwargs and media_io_kwargs, within the server's limits
    switches: [trust-request-mm-kwargs]
  - why: pictures are taken only as files, and encoded by the server that answers
    switches: [enable-mm-embeds]
    values: [ec-events-config, ec-manager-config]
  - why: the vision tower runs on the model's own devices, with the room that the largest picture needs
    switches: [mm-device-do-normalize, mm-encoder-fp8-scale-save-every-wrap, skip-mm-profiling]
    values: [encoder-cache-size, mm-encoder-attn-backend, mm-encoder-attn-dtype, mm-encoder-fp8-scale-path,
      mm-encoder-fp8-scale-save-margin, mm-encoder-fp8-scale-save-path, mm-encoder-tp-mode]
  - why: one process decodes pictures on the CPU, and names them by SHA-256
    switches: [enable-shm-tensor-arena]
    values: [mm-hasher-algorithm, mm-ipc-gpu-memory-gb, mm-processor-cache-type, mm-processor-device,
      mm-shm-cache-buffer-name, mm-shm-cache-max-object-size-mb, mm-tensor-ipc, mm-tensor-refs-config]
  - why: the model sees all the tokens of a video
    values: [video-pruning-method, video-pruning-rate]
  - why: it concerns a kind of model that is not served
    switches: [cohere-is-reasoning-model, enable-flash-late-interaction, enable-hc-sp, kv-sharing-fast-prefill,
      swa-bounded-replay]
    values: [cohere-format, engram-config, kda-decode-backend, kda-prefill-backend, sparse-indexer-topk-backend]
  - why: recurrent state is kept in float32 wherever the device allows it
    switches: [enable-mamba-cache-stochastic-rounding]
    values: [mamba-cache-dtype, mamba-cache-philox-rounds, mamba-ssm-cache-dtype]
  - why: recurrent state always has slots of its own beside the blocks, which keep their usual size
    switches: [disable-hybrid-kv-cache-manager]
    values: [mamba-block-size]
  - why: snapshots of recurrent state are taken where prompts and replies end or part, up to --state-snapshots
    switches: [enable-mamba-shared-prefix-checkpoint]
    values: [prefix-cache-retention-interval]
  - why: the prefix cache always keeps snapshots of recurrent state, unless it is turned off
    former: true
    values: [mamba-cache-mode]
  - why: the device decides which kernels compute recurrent layers
    switches: [use-replayssm]
    values: [gdn-prefill-backend, mamba-backend, mamba-prefill-backend, mamba-ssu-algorithm, replayssm-buffer-len]
  - why: the kernels are those of Jumar and CANN, and the device decides among them
    switches: [enable-batch-sharded-sampling, enable-flashinfer-autotune, jit-monitor-verbose, monokernel,
      use-fp64-gumbel]
    values: [attention-backend, ir-op-priority, jit-monitor-mode, kernel-config, linear-backend, moe-backend]
  - why: --execution-mode chooses what is fused and recorded
    values: [optimization-level, performance-mode]
  - why: --batch-buckets sets the sizes that are recorded
    values: [max-cudagraph-capture-size]
  - why: the cache has one type, and is a pool that is allocated at the start
    switches: [enable-cumem-allocator, enable-extensible-kv-cache]
    lists: [kv-cache-dtype-skip-layers]
  - why: cached prefixes are matched by their tokens, in whole blocks
    values: [prefix-caching-hash-algo, prefix-match-unit]
  - why: --kv-offloading-size alone sets up the second tier, which is built in
    values: [kv-offloading-backend]
  - why: weights stay on the device
    values: [cpu-offload-gb, offload-backend, offload-group-size,
      offload-num-in-group, offload-prefetch-step]
    lists: [cpu-offload-params, offload-params]
  - why: the cache publishes no events, and loads all that its admitted requests need
    values: [kv-events-config, max-async-kv-loads-per-step, max-num-inflight-kv-loads]
  - why: prefill is always chunked, and --max-num-batched-tokens sets the size
    switches: [enable-chunked-prefill]
    values: [max-num-scheduled-tokens]
  - why: it tunes the scheduler of vLLM, and ours has rules of its own
    switches: [enable-prefill-hold, long-prefill-token-threshold-adaptive, scheduler-reserve-full-isl]
    values: [async-scheduling-depth, cache-aware-admission-threshold, cache-aware-admission-window,
      prefill-hold-max-wait, prefill-hold-ttft-weight, prefill-schedule-interval, scheduler-cls, watermark]
  - why: --max-num-seqs and --max-num-queued-reqs bound the requests that run and wait
    values: [max-num-active-seqs, max-num-queued-tokens]
  - why: one process runs all the ranks of a host
    switches: [ray-workers-use-nsight]
    values: [data-parallel-backend, data-parallel-supervisor-port, distributed-executor-backend,
      dp-supervisor-probe-failure-threshold, dp-supervisor-probe-interval-s, dp-supervisor-probe-timeout-s,
      dp-sync-interval, headless-client-handshake-address]
  - why: --data-parallel-rank alone makes a server one replica behind a router
    switches: [data-parallel-external-lb]
  - why: collectives go through HCCL or shared memory, a whole step at a time
    switches: [disable-custom-all-reduce, disable-nccl-for-dp-synchronization, enable-dbo]
    values: [all2all-backend, dbo-decode-token-threshold, dbo-prefill-token-threshold, dbo-schedule, ubatch-size]
  - why: Jumar deals tokens to ranks and steps to stages in one way only
    switches: [dcp-q-replicate]
    values: [cp-kv-cache-interleave-size, dcp-comm-backend, dcp-kv-cache-interleave-size, pp-microbatch-min-tokens]
  - why: experts stay on the ranks that they were dealt to
    switches: [enable-elastic-ep, enable-eplb]
    values: [elastic-ep-max-dp-size, eplb-config, expert-placement-strategy]
  - why: --cpu-binding keeps each rank on its NUMA node
    switches: [numa-bind]
    lists: [numa-bind-cpus, numa-bind-nodes]
  - why: --step-timeout and --cluster-join-timeout bound the waits, and a fault stops the server
    switches: [enable-fault-tolerance]
    values: [all2all-timeout-seconds, cpu-distributed-timeout-seconds,
      data-parallel-coordinator-startup-timeout-seconds, distributed-timeout-seconds, fault-tolerance-config,
      watchdog-config]
  - why: the engine cannot be put to sleep
    switches: [checkpoint-prepare-on-startup, enable-nccl-comm-suspend, enable-sleep-mode, sleep-mode-offload-cudagraph]
    values: [sleep-mode-backend]
    lists: [sleep-preserve-parameter-names]
  - why: tool calls are always parsed when a request brings tools
    switches: [enable-auto-tool-choice]
  - why: text parts are joined into a string, unless the message has pictures
    values: [chat-template-content-format]
  - why: grammars run on llguidance, and --reasoning-parser says how thoughts are marked
    values: [reasoning-config, structured-outputs-config]
  - why: it concerns a route or a field of a request that is not served
    switches: [disable-fastapi-docs, enable-offline-docs, enable-prompt-embeds, enable-prompt-token-ids,
      enable-scale-out]
    values: [endpoint-plugin-stop-timeout, tool-server]
  - why: a request that disables thinking sets enable_thinking to false in the chat template
    values: [anthropic-disabled-thinking-effort]
  - why: /tokenizer_info and /load are always served, and replies always carry X-Request-Id
    switches: [enable-request-id-headers, enable-server-load-tracking, enable-tokenizer-info-endpoint]
  - why: replies carry neither a fingerprint nor timings
    switches: [enable-per-request-metrics]
    values: [fingerprint-mode, fingerprint-value, per-request-spec-decode-metrics]
  - why: a stream has an event for each new piece of text
    values: [stream-interval]
  - why: the routes and the page work under any prefix that a proxy strips
    values: [root-path]
  - why: --io-threads sets the number of HTTP threads
    values: [api-server-count, renderer-num-workers]
  - why: the headers of a request may take 64 KiB, and --max-prompt-bytes bounds its text
    values: [h11-max-header-count, h11-max-incomplete-event-size, max-tokenize-tokens]
  - why: the log never holds prompts or replies
    switches: [enable-log-deltas, enable-log-outputs, log-error-stack]
    values: [max-log-len]
  - why: --log-level, --disable-log-requests and --disable-log-stats shape the log
    switches: [aggregate-engine-logging, disable-uvicorn-access-log, enable-logging-iteration-details]
    values: [disable-access-log-for-endpoints, logging-config, uvicorn-log-level]
  - why: the model and its features decide which series /metrics has
    switches: [cudagraph-metrics, enable-mfu-metrics, kv-cache-metrics]
    values: [custom-histogram-buckets, kv-cache-metrics-sample, show-hidden-metrics-for-version]
  - why: --trace writes a trace
    switches: [enable-layerwise-nvtx-tracing]
    values: [otlp-traces-endpoint, profiler-config]
    lists: [collect-detailed-traces]
  - why: a variable that has no effect is named in the log
    switches: [fail-on-environ-validation]
  - why: --reasoning-parser alone turns it on
    former: true
    switches: [enable-reasoning]
  - why: grammars run on llguidance
    former: true
    values: [guided-decoding-backend]
  - why: it tunes a part of vLLM that has no counterpart
    former: true
    switches: [calculate-kv-scales, disable-cascade-attn, disable-frontend-multiprocessing,
      disable-mm-preprocessor-cache]
    values: [max-long-partial-prefills, max-num-partial-prefills, max-seq-len-to-capture, swap-space]
