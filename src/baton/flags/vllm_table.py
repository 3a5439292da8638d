"""What becomes of each flag of vLLM 0.35's `serve` and `bench serve`, and of a few older ones.

The commands, `LLM` and the lists in docs/vllm.md all come from here. An entry is one of:

    --name         a switch, with its --no- form. Of a missing feature, only the switch is refused
    --name=*       a flag with any value
    --name=...     a flag with any number of values
    --name=a|b     only these values, of a flag that Baton has
    --name!=a|b    any value but these, which ask for nothing
    --name,-n=*    a flag with a second spelling
    --name.key=*   a key of a flag that takes JSON
"""

from baton.flags.vllm_rules import Table

_KV = "--kv-transfer-config"
_EXTRA = f"{_KV}.kv_connector_extra_config"
_SPEC = "--speculative-config"

SERVE = Table(
    implemented="""
        --additional-config --all2all-backend --allow-credentials --allowed-headers
        --allowed-methods --allowed-origins --api-key --block-size --chat-template
        --chat-template-content-format --config --data-parallel-size --data-parallel-size-local
        --default-chat-template-kwargs --device-memory-utilization --disable-custom-all-reduce
        --disable-uvicorn-access-log --distributed-executor-backend --download-dir --dtype
        --enable-eplb --enable-expert-parallel --enable-prefix-caching
        --enable-return-routed-experts --enable-ssl-refresh --eplb-config --generation-config
        --gpu-memory-utilization --hf-overrides --hf-token --host --kv-cache-dtype
        --kv-cache-memory-bytes --kv-transfer-config --log-level --logging-config --max-logprobs
        --max-model-len --max-num-batched-tokens --max-num-queued-reqs --max-num-seqs --model
        --numa-bind --numa-bind-nodes --num-scheduler-steps
        --num-gpu-blocks-override --override-generation-config --port --quantization
        --reasoning-parser --revision --root-path --scheduling-policy --seed --served-model-name
        --shutdown-timeout --spec-method --spec-model --spec-tokens --speculative-config
        --sse-keep-alive-interval --ssl-ca-certs --ssl-cert-reqs --ssl-certfile --ssl-ciphers
        --ssl-keyfile --structured-outputs-config --tensor-parallel-size --tokenizer
        --tokenizer-mode --tokenizer-revision --tool-call-parser
    """,
    without_effect={
        "Baton has no float16, and computes in bfloat16 instead.": "--dtype=half|float16",
        "Baton's own ZeroMQ connector moves the KV cache, and a prompt that it fails to bring is "
        "computed again.": f"""
            {_KV}.kv_connector=NixlConnector|NixlPullConnector {_KV}.engine_id=*
            {_KV}.kv_buffer_device=* {_KV}.kv_buffer_size=* {_KV}.kv_ip=* {_KV}.kv_rank=*
            {_KV}.kv_parallel_size=* {_KV}.kv_load_failure_policy=*
            {_KV}.enable_permute_local_kv=* {_KV}.enable_kv_checksum=* {_EXTRA}.backends=*
            {_EXTRA}.bidirectional_kv_xfer=* {_EXTRA}.decoder_kv_blocks_ttl=*
            {_EXTRA}.enforce_handshake_compat=* {_EXTRA}.engine_ttl=*
            {_EXTRA}.kv_recompute_threshold=* {_EXTRA}.mamba_checkpoint_backoff=*
            {_EXTRA}.num_threads=* {_EXTRA}.push_registration_timeout=*
            {_EXTRA}.ucx_backend_params=* --max-num-inflight-kv-loads=*
            --max-async-kv-loads-per-step=*
        """,
        "Baton runs no remote code.": "--trust-remote-code --code-revision=*",
        "Baton always does this.": """
            --enable-auto-tool-choice --enable-prompt-tokens-details --enable-request-id-headers
            --enable-tokenizer-info-endpoint --exclude-tools-when-tool-choice-none
            --language-model-only
        """,
        "The CPU's execution is eager. On a GPU, Baton chooses what to compile and capture.": f"""
            --enforce-eager --compilation-config,-cc=* --optimization-level,-O=*
            --cudagraph-capture-sizes=... --cuda-graph-sizes=... --max-cudagraph-capture-size=*
            --max-seq-len-to-capture=* --cudagraph-metrics --performance-mode=*
            --jit-monitor-mode=* --jit-monitor-verbose {_SPEC}.enforce_eager=*
        """,
        "Baton has its own models and kernels, which --kernels chooses.": f"""
            --model-impl=* --attention-backend=* --attention-config,-ac=* --kernel-config=*
            --moe-backend=* --linear-backend=* --sparse-indexer-topk-backend=* --ir-op-priority=*
            --enable-flashinfer-autotune --monokernel --disable-cascade-attn --mamba-backend=*
            --mamba-ssu-algorithm=* --mamba-prefill-backend=* --gdn-prefill-backend=*
            --kda-prefill-backend=* --kda-decode-backend=* --use-replayssm
            --replayssm-buffer-len=* --use-fp64-gumbel {_SPEC}.moe_backend=*
            {_SPEC}.attention_backend=*
        """,
        "Baton finds a checkpoint's files itself, and maps its own packed copy of the weights.": """
            --safetensors-load-strategy=* --safetensors-prefetch-num-threads=*
            --safetensors-prefetch-block-size=* --shuffle-safetensors-files --ignore-patterns=...
            --model-loader-extra-config=* --use-tqdm-on-load --release-weight-page-cache
            --pt-load-map-location=* --max-parallel-loading-workers=* --enable-ep-weight-filter
            --allow-deprecated-quantization --tokenizer-mode=hf|slow
        """,
        "Baton's scheduler always computes prompts in chunks, keeps to its own order, and sends "
        "tokens after each step.": """
            --enable-chunked-prefill --max-num-scheduled-tokens=* --max-num-active-seqs=*
            --max-num-queued-tokens=* --long-prefill-token-threshold=*
            --long-prefill-token-threshold-adaptive --max-num-partial-prefills=*
            --max-long-partial-prefills=* --scheduler-reserve-full-isl --watermark=*
            --prefill-schedule-interval=* --enable-prefill-hold --prefill-hold-ttft-weight=*
            --prefill-hold-max-wait=* --cache-aware-admission-window=*
            --cache-aware-admission-threshold=* --async-scheduling --async-scheduling-depth=*
            --stream-interval=*
        """,
        "Baton lays out its own KV cache. --prefix-cache-dir keeps it on disk too.": """
            --enable-extensible-kv-cache --prefix-caching-hash-algo=* --prefix-match-unit=*
            --prefix-cache-retention-interval=* --kv-sharing-fast-prefill --swa-bounded-replay
            --disable-hybrid-kv-cache-manager --mamba-block-size=* --mamba-cache-mode=*
            --enable-mamba-shared-prefix-checkpoint --enable-mamba-cache-stochastic-rounding
            --mamba-cache-philox-rounds=* --kv-offloading-size=* --kv-offloading-backend=*
            --swap-space=* --enable-cumem-allocator
        """,
        "Baton places its ranks, divides their work and links them in its own way.": """
            --all2all-backend=auto|pplx|deepep_v2|mori|mori_high_throughput|mori_low_latency
            --all2all-backend=moonep|nixl_ep|mooncake_ep|alltoall_batched|passthrough
            --all2all-backend=flashinfer_all2allv|flashinfer_nvlink_two_sided
            --all2all-backend=flashinfer_nvlink_one_sided --all2all-timeout-seconds=*
            --distributed-executor-backend=uni --distributed-timeout-seconds=*
            --cpu-distributed-timeout-seconds=* --master-addr=* --master-port=*
            --data-parallel-address,-dpa=* --data-parallel-rpc-port,-dpp=*
            --data-parallel-coordinator-startup-timeout-seconds=* --dp-sync-interval=*
            --disable-nccl-for-dp-synchronization
            --numa-bind-cpus=... --decode-context-parallel-size,-dcp=* --dcp-comm-backend=*
            --dcp-q-replicate --dcp-kv-cache-interleave-size=* --cp-kv-cache-interleave-size=*
            --enable-hc-sp --enable-batch-sharded-sampling --enable-dbo --ubatch-size=*
            --dbo-decode-token-threshold=* --dbo-prefill-token-threshold=* --dbo-schedule=*
            --enable-shm-tensor-arena --expert-placement-strategy=* --eplb-config.policy=*
            --eplb-config.communicator=* --eplb-config.log_balancedness_interval=*
            --eplb-config.enable_migration_batching=* --eplb-config.draft_num_redundant_experts=*
        """,
        "Drafts never change an answer, and Baton makes them in its own way.": f"""
            {_SPEC}.draft_tensor_parallel_size=* {_SPEC}.draft_decode_context_parallel_size=*
            {_SPEC}.draft_enable_eplb=* {_SPEC}.draft_sample_method=* {_SPEC}.max_model_len=*
            {_SPEC}.draft_temperature_scale=* {_SPEC}.draft_lm_head_quantization=*
            {_SPEC}.quantization=* {_SPEC}.kv_cache_dtype=* {_SPEC}.parallel_drafting=*
            {_SPEC}.index_share_for_mtp_iteration=* {_SPEC}.use_local_argmax_reduction=*
            {_SPEC}.enable_adaptive_verification=* {_SPEC}.prefill_skip_draft_verification=*
            {_SPEC}.num_speculative_tokens_per_batch_size=* {_SPEC}.disable_padded_drafter_batch=*
        """,
        "llguidance constrains all structured output and every tool call.": """
            --structured-outputs-config.backend=* --guided-decoding-backend=* --tool-strict-level=*
        """,
        "Baton serves text alone, and a request with other media gets a 400.": """
            --allowed-local-media-path=* --allowed-media-domains=... --limit-mm-per-prompt=*
            --media-io-kwargs=* --mm-processor-kwargs=* --mm-processor-cache-gb=*
            --mm-processor-cache-type=* --mm-processor-device=* --mm-hasher-algorithm=*
            --mm-shm-cache-max-object-size-mb=* --mm-shm-cache-buffer-name=*
            --mm-encoder-tp-mode=* --mm-encoder-attn-backend=* --mm-encoder-attn-dtype=*
            --mm-encoder-fp8-scale-path=* --mm-encoder-fp8-scale-save-path=*
            --mm-encoder-fp8-scale-save-margin=* --mm-encoder-fp8-scale-save-every-wrap
            --mm-tensor-ipc=* --mm-ipc-gpu-memory-gb=* --mm-device-do-normalize
            --interleave-mm-strings --skip-mm-profiling --video-pruning-rate=*
            --video-pruning-method=* --disable-chunked-mm-input --encoder-cache-size=*
            --trust-request-mm-kwargs
        """,
        "Baton has its own HTTP server, with fixed limits and no pages of API docs.": """
            --api-server-count,-asc=* --renderer-num-workers=* --disable-frontend-multiprocessing
            --h11-max-incomplete-event-size=* --h11-max-header-count=* --max-tokenize-tokens=*
            --disable-fastapi-docs --enable-offline-docs --fail-on-environ-validation
            --watchdog-config=*
        """,
        "Baton's metrics are fixed. It logs a line for each request but a probe's, and never a "
        "prompt or an answer.": """
            --enable-log-requests --enable-log-outputs --enable-log-deltas --max-log-len=*
            --log-error-stack --uvicorn-log-level=* --disable-access-log-for-endpoints=*
            --disable-log-stats --aggregate-engine-logging --enable-logging-iteration-details
            --show-hidden-metrics-for-version=* --kv-cache-metrics --kv-cache-metrics-sample=*
            --custom-histogram-buckets=* --enable-mfu-metrics --enable-server-load-tracking
            --enable-layerwise-nvtx-tracing --logging-config.configure_logging=*
        """,
        "This only tunes a feature that Baton lacks.": """
            --max-loras=* --max-lora-rank=* --max-expert-lora-rank=* --max-cpu-loras=*
            --lora-split-k-reduction=* --lora-dtype=* --lora-target-modules=...
            --enable-tower-connector-lora --fully-sharded-loras --enable-lora-embedding-modules
            --specialize-active-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras
            --max-lora-cls-labels=* --sleep-mode-backend=* --sleep-mode-offload-cudagraph
            --sleep-preserve-parameter-names=... --enable-nccl-comm-suspend --offload-backend=*
            --cpu-offload-params=... --offload-num-in-group=* --offload-prefetch-step=*
            --offload-params=... --pp-microbatch-min-tokens=* --elastic-ep-max-dp-size=*
            --fault-tolerance-config=* --data-parallel-supervisor-port=*
            --dp-supervisor-probe-interval-s=* --dp-supervisor-probe-timeout-s=*
            --dp-supervisor-probe-failure-threshold=* --collect-detailed-traces=...
            --enable-flash-late-interaction --cohere-is-reasoning-model --cohere-format=*
            --endpoint-plugin-stop-timeout=* --engram-config=*
        """,
    },
    missing={
        "Baton has no LoRA. Merge the adapter into the weights.": """
            --enable-lora --lora-modules=... --default-mm-loras=*
        """,
        "Baton has no pipeline or prefill context parallelism. Use -tp and -dp.": """
            --pipeline-parallel-size,-pp!=1 --prefill-context-parallel-size,-pcp!=1
        """,
        "A worker spans hosts only with --distributed-executor-backend ray or external_launcher, "
        "and baton router balances whole workers.": """
            --nnodes,-n!=1 --node-rank,-r!=0 --headless --headless-client-handshake-address=*
            --data-parallel-rank,-dpn=* --data-parallel-start-rank,-dpr!=0
            --data-parallel-backend,-dpb!=mp --data-parallel-hybrid-lb,-dph
            --data-parallel-external-lb,-dpe --data-parallel-multi-port-external-lb,-dpm
        """,
        "A worker's ranks are fixed, and its balancer starts from the plain placement.": """
            --enable-elastic-ep --enable-fault-tolerance --eplb-config.initial_placement=*
            --eplb-config.rebalance!=true
        """,
        "Baton has none of these types of KV cache, and one type serves all layers. "
        "--kv-cache-dtype int8 halves the cache.": """
            --kv-cache-dtype=fp8|fp8_e4m3|fp8_e5m2|fp8_inc|fp8_ds_mla|nvfp4|float16
            --kv-cache-dtype=nvfp4_ds_mla|nvfp4_4over6|nvfp4_swa_fp8|nvfp4_4over6_swa_fp8|mxfp4_mla
            --kv-cache-dtype=turboquant_k8v4|turboquant_4bit_nc|turboquant_k3v4_nc
            --kv-cache-dtype=turboquant_3bit_nc|octave_k3v4|octave_k3v3|octave_k3v3_compact
            --kv-cache-dtype=ultraquant_4bit|int4_per_token_head|int8_per_token_head
            --kv-cache-dtype=fp8_per_token_head
            --kv-cache-dtype-skip-layers=... --calculate-kv-scales --mamba-cache-dtype!=auto
            --mamba-ssm-cache-dtype!=auto|float32
        """,
        "Baton quantises at load only with --quantization w8a8 or w4a8.": "--quantization-config=*",
        "Baton's methods of speculation are auto, ngram and mtp.": f"""
            {_SPEC}.subfolder=*
            {_SPEC}.method=eagle|eagle3|draft_model|medusa|mlp_speculator|suffix|dflash|dspark
            {_SPEC}.rejection_sample_method!=standard
        """,
        "Baton has no other KV connectors, and publishes no cache events.": f"""
            {_KV}.kv_connector=NixlPushConnector|MultiConnector|MoRIIOConnector|HiSparseConnector
            {_KV}.kv_connector=LMCacheConnectorV1|LMCacheMPConnector|FlexKVConnectorV1
            {_KV}.kv_connector=MooncakeConnector|MooncakePullConnector|MooncakeStoreConnector
            {_KV}.kv_connector=OffloadingConnector|SimpleCPUOffloadConnector|UMBPStoreConnector
            {_KV}.kv_connector=HF3FSKVConnector|DecodeBenchConnector|PrefillBenchConnector
            {_KV}.kv_connector=ExampleConnector|ExampleHiddenStatesConnector
            {_KV}.kv_connector_module_path=* --kv-events-config=*
        """,
        "Baton only generates text. It has no embeddings, scores or diffusion.": """
            --runner!=auto|generate --task!=auto|generate --convert!=auto|none --pooler-config=*
            --diffusion-config,-dc=*
        """,
        "Baton takes no embeddings as input, and runs no encoders.": """
            --enable-prompt-embeds --enable-mm-embeds --mm-encoder-only --ec-transfer-config=*
            --ec-events-config=* --ec-manager-config=* --mm-tensor-refs-config=*
        """,
        "Baton reads transformers' layout and GGUF, but not Mistral's own or other formats.": """
            --config-format!=auto|hf --tokenizer-mode=mistral
            --load-format!=auto|hf|safetensors|fastsafetensors|instanttensor|runai_streamer|pt|gguf
        """,
        "The configuration is the checkpoint's own. Change it with --hf-overrides.": """
            --hf-config-path=* --rope-scaling=* --rope-theta=* --disable-sliding-window
        """,
        "Baton takes this from the environment. Set CUDA_VISIBLE_DEVICES.": "--device-ids=*",
        "Baton loads no plugins or classes of yours.": """
            --logits-processors=... --io-processor-plugin=* --model-class-overrides=*
            --reasoning-parser-plugin=* --structured-outputs-config.reasoning_parser_plugin=*
            --tool-parser-plugin=* --tool-server=* --worker-cls!=auto --worker-extension-cls=*
            --scheduler-cls=* --middleware=* --logging-config.pylogging_config_file=*
        """,
        "Baton keeps its weights on the device, and neither sleeps nor takes them from a peer.": """
            --cpu-offload-gb!=0 --offload-group-size!=0 --enable-sleep-mode
            --checkpoint-prepare-on-startup --model-share-config=* --weight-transfer-config=*
        """,
        "Baton lacks this way of sampling or of constraining an answer.": """
            --logprobs-mode!=raw_logprobs --masked-token-ids=... --watermark-config=*
            --enable-trace-replay --reasoning-config=*
            --structured-outputs-config.disable_any_whitespace!=false
            --structured-outputs-config.disable_additional_properties!=false
            --structured-outputs-config.enable_in_reasoning!=false
        """,
        "Baton lacks this way of making a prompt.": """
            --skip-tokenizer-init --trust-request-chat-template --enable-prompt-token-ids
            --chat-template-content-format=openai --reasoning-effort-map=*
            --anthropic-disabled-thinking-effort!=auto
        """,
        "Only a request's own fields shape its reply.": """
            --return-tokens-as-token-ids --enable-force-include-usage --response-role!=assistant
            --fingerprint-mode!=full|hash --fingerprint-value=*
        """,
        "Replies cannot carry these data.": """
            --aux-output-config=* --return-sampling-mask
            --enable-per-request-metrics --per-request-spec-decode-metrics!=none
        """,
        "Baton has no traces and no profiler.": """
            --otlp-traces-endpoint=* --profiler-config=* --ray-workers-use-nsight
        """,
        "Baton serves its HTTP routes over TCP, and no others.": """
            --grpc --grpc-port=* --uds=* --tokens-only --enable-scale-out
        """,
    },
)

BENCH_SERVE = Table(
    implemented="""
        --append-result --backend --base-url --burstiness --custom-output-len --dataset-name
        --dataset-path --disable-shuffle --disable-tqdm --endpoint --extra-body
        --frequency-penalty --goodput --header --host --ignore-eos --input-len --insecure --label
        --logprobs --max-concurrency --metadata --metric-percentiles --min-p --model
        --no-oversample --num-prompts --num-warmups --output-len --percentile-metrics --port
        --prefix-repetition-num-prefixes --prefix-repetition-output-len
        --prefix-repetition-prefix-len --prefix-repetition-suffix-len --presence-penalty
        --ramp-up-end-rps --ramp-up-start-rps --ramp-up-strategy --random-input-len
        --random-output-len --random-prefix-len --random-range-ratio --ready-check-timeout-sec
        --repetition-penalty --request-id-prefix --request-rate --result-dir --result-filename
        --save-detailed --save-result --seed --served-model-name --sharegpt-output-len
        --temperature --tokenizer --top-k --top-p
    """,
    without_effect={
        "The bench runs no remote code, and reads the tokenizer with transformers.": """
            --trust-remote-code --tokenizer-mode=*
        """,
        "The bench never applies a chat template itself.": """
            --skip-chat-template --custom-skip-chat-template
        """,
        "This only tunes a dataset or a feature that the bench lacks.": """
            --no-stream --no-reranker --enable-multimodal-chat --custom-ensure-client-side-data
            --spec-bench-output-len=* --spec-bench-category=* --speed-bench-dataset-subset=*
            --speed-bench-output-len=* --speed-bench-category=* --timed-trace-chunk-hash-size=*
            --timed-trace-sec-multiplier=* --timed-trace-label-timestamp=*
            --timed-trace-label-input-length=* --timed-trace-label-output-length=*
            --timed-trace-label-hash-ids=* --blazedit-min-distance=* --blazedit-max-distance=*
            --asr-max-audio-len-sec=* --asr-min-audio-len-sec=* --hf-subset=* --hf-split=*
            --hf-name=* --hf-output-len=* --bfcl-categories=* --random-batch-size=*
            --random-mm-base-items-per-request=* --random-mm-num-mm-items-range-ratio=*
            --random-mm-limit-mm-per-prompt=* --random-mm-bucket-config=*
            --random-mm-video-encode-fps=* --lora-assignment=* --timeline-itl-thresholds=*
        """,
    },
    missing={
        "The datasets are random, prefix_repetition, sharegpt and custom.": """
            --dataset-name=burstgpt|hf|random-mm|random-rerank|custom_audio|custom_image
            --dataset-name=sonnet|spec_bench|speed_bench|timed_trace --self-timed
        """,
        "The bench lacks this kind of load.": """
            --use-beam-search --lora-modules=... --probe-request-rate!=0 --skip-tokenizer-init
        """,
        "The server renders chats. Put chat_template_kwargs into --extra-body.": """
            --chat-template-kwargs=*
        """,
        "The bench starts no profiler, and draws only --plot.": """
            --profile --plot-timeline --plot-dataset-stats
        """,
    },
)
