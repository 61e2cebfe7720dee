"""What we rely on in vLLM besides the targets of our hooks.

`shadow_core/in_engine/attributes.py` explains the notation.
"""

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_ENGINE = "vllm.v1.engine"
_CORE = "vllm.v1.core"
_EVENTS = "vllm.distributed.kv_events"
_OFFLOAD = "vllm.v1.kv_offload"
_LMCACHE = "lmcache.integration.vllm"
_KV = "vllm.v1.kv_cache_interface"

ATTRIBUTES = {
    "vllm:": "__version_tuple__",
    # The command line.
    "vllm.entrypoints.cli:": "serve?",
    "vllm.entrypoints.cli.serve:": "ServeSubcommand validate_parsed_serve_args",
    "vllm.entrypoints.cli.serve:ServeSubcommand": "subparser_init",
    "vllm.utils.argparse_utils:": "FlexibleArgumentParser",
    "vllm.utils.argparse_utils:FlexibleArgumentParser": "add_subparsers? parse_args prog?",
    # The configuration.
    "vllm.config:VllmConfig": """
        attention_config cache_config compilation_config device_config kv_events_config load_config
        model_config parallel_config speculative_config""",
    "vllm.config:AttentionConfig": "backend",
    "vllm.config:CacheConfig": """
        block_size cache_dtype enable_prefix_caching gpu_memory_utilization kv_cache_memory_bytes
        mamba_cache_mode<0.35 prefix_caching_hash_algo prefix_match_unit use_replayssm>=0.32""",
    "vllm.config:CompilationConfig": "static_forward_context",
    "vllm.config:DeviceConfig": "device_type",
    "vllm.config:KVEventsConfig": """
        buffer_steps enable_kv_cache_events endpoint hwm max_queue_size publisher replay_endpoint
        topic""",
    "vllm.config:LoadConfig": "load_format",
    "vllm.config:ModelConfig": """
        dtype get_vocab_size hf_config hf_overrides is_multimodal_model model quantization
        revision runner_type""",
    "vllm.config:ParallelConfig": """
        assigned_physical_gpu_ids cp_kv_cache_interleave_size data_parallel_index
        data_parallel_rank_local data_parallel_size decode_context_parallel_size
        enable_expert_parallel nnodes_within_dp pipeline_parallel_size tensor_parallel_size
        world_size""",
    "vllm.config:LoggingConfig": "formatter>=0.35 pylogging_config_file>=0.32",
    "vllm.config:SchedulerConfig": "max_num_queued_reqs>=0.32 max_num_queued_tokens>=0.32",
    "vllm.config:SpeculativeConfig": "method model num_speculative_tokens",
    "torch:": "zeros?",
    "torch:Generator": "get_offset? set_offset?",
    "transformers:PretrainedConfig": "_commit_hash?",
    # The API server.
    "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat": "parser_cls",
    "vllm.entrypoints.openai.models.protocol:LoRAModulePath": "path",
    "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": "background request_id stream",
    "vllm.entrypoints.openai.responses.protocol:ResponsesResponse": "created_at status",
    "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses": """
        background_tasks create_responses msg_store response_store response_store_lock
        responses_stream_generator tool_server""",
    "vllm.outputs:CompletionOutput": "finish_reason index text token_ids",
    "vllm.outputs:RequestOutput": "outputs",
    "vllm.renderers.base:BaseRenderer": "_build_tokens_prompt _tokenize_text_prompt_async>=0.35",
    "vllm.sampling_params:SamplingParams": """
        extra_args output_kind prompt_logprobs skip_reading_prefix_cache structured_outputs""",
    "vllm.sampling_params:StructuredOutputsParams": "_backend _backend_was_auto",
    "vllm.sampling_params:RequestOutputKind": "DELTA",
    f"{_ENGINE}:": "EngineCoreOutput EngineCoreRequestType FinishReason",
    f"{_ENGINE}:EngineCoreOutput": """
        finish_reason new_logprobs new_prompt_logprobs_tensors new_token_ids prefill_stats
        request_id stop_reason routed_experts? new_sampling_mask? prompt_token_id_logprobs?
        error? kv_transfer_params""",
    f"{_ENGINE}:EngineCoreRequest": """
        client_index current_wave data_parallel_rank prompt_token_ids request_id sampling_params""",
    f"{_ENGINE}:EngineCoreRequestType": "ADD UTILITY WAKEUP",
    f"{_ENGINE}.async_llm:AsyncLLM": "abort engine_core output_processor scheduler_config>=0.32",
    f"{_ENGINE}.async_llm:AsyncLLM.abort": "internal",
    f"{_ENGINE}.async_llm:AsyncLLM.add_request": "params",
    f"{_ENGINE}.async_llm:AsyncLLM.generate": "sampling_params",
    f"{_ENGINE}.core_client:": "_with_packed_prompt>=0.35",
    f"{_ENGINE}.core_client:AsyncMPClient": """
        _send_input add_request_async client_index core_engines""",
    f"{_ENGINE}.core_client:DPLBAsyncMPClient": "get_core_engine_for_request",
    f"{_ENGINE}.detokenizer:FastIncrementalDetokenizer": "stream skip_special_tokens tokenizer",
    f"{_ENGINE}.output_processor:OutputProcessor": "process_outputs request_states",
    f"{_ENGINE}.output_processor:RequestOutputCollector": "get_nowait request_id",
    f"{_ENGINE}.output_processor:RequestState": "detokenizer is_prefilling request_index stats",
    "vllm.v1.metrics.stats:": "IterationStats PrefillStats",
    "vllm.v1.metrics.stats:PrefillStats": "num_cached_tokens",
    "vllm.v1.outputs:": "LogprobsLists LogprobsTensors",
    "starlette.applications:Starlette": "state? openai_serving_chat?",
    # The engine core.
    "vllm.distributed:": "kv_events?",
    f"{_EVENTS}:": "AllBlocksCleared BlockRemoved BlockStored KVEventBatch ZmqEventPublisher",
    f"{_EVENTS}:BlockStored": "block_hashes group_idx medium",
    f"{_EVENTS}:KVEventBatch": "data_parallel_rank events",
    f"{_EVENTS}:ZmqEventPublisher": "offset_endpoint_port",
    f"{_CORE}.block_pool:BlockHashToBlockMap": "_cache",
    f"{_ENGINE}.core:EngineCoreProc": """
        batch_queue_size check_for_draft_tokens has_work input_queue model_executor scheduler
        vllm_config""",
    "vllm.v1.executor.abstract:Executor": "collective_rpc get_kv_connector_handshake_metadata",
    f"{_CORE}.block_pool:BlockPool": """
        _insert_block_hash _maybe_evict_cached_block _remove_cached_block_hashes blocks
        cache_full_blocks cached_block_hash_to_block enable_caching free_blocks get_cached_block
        num_gpu_blocks reset_prefix_cache touch""",
    f"{_CORE}.block_pool:BlockPool.cache_full_blocks": """
        request blocks num_cached_blocks num_full_blocks block_size kv_cache_group_id""",
    f"{_CORE}.kv_cache_coordinator:KVCacheCoordinator": """
        find_longest_cache_hit retention_interval single_type_managers""",
    f"{_CORE}.single_type_kv_cache_manager:SingleTypeKVCacheManager": """
        block_size get_num_skipped_tokens num_cached_block req_to_blocks""",
    f"{_CORE}.kv_cache_manager:KVCacheManager": "block_pool coordinator get_block_ids take_events",
    f"{_CORE}.kv_cache_utils:": "NONE_HASH get_group_id init_none_hash",
    f"{_CORE}.kv_cache_utils:KVCacheBlock": """
        block_hash block_hash_num_tokens block_id is_null ref_cnt""",
    f"{_CORE}.sched.output:SchedulerOutput": """
        finished_req_ids num_scheduled_tokens scheduled_encoder_inputs
        total_num_scheduled_tokens""",
    f"{_CORE}.sched.scheduler:Scheduler": """
        connector kv_cache_config kv_cache_manager max_num_scheduled_tokens requests
        reset_prefix_cache running structured_output_manager waiting""",
    f"{_CORE}.sched.request_queue:RequestQueue": "add_request remove_requests",
    "vllm.utils.hashing:": "get_hash_fn_by_name",
    "vllm.v1.request:Request": """
        _all_token_ids append_output_token_ids block_hashes num_computed_tokens num_in_flight_tokens
        num_output_tokens num_preemptions num_tokens prefill_stats request_id sampling_params status
        structured_output_request use_structured_output""",
    "vllm.v1.structured_output:StructuredOutputManager": """
        accept_tokens|should_advance accept_tokens|should_fill_bitmask
        accept_tokens|trim_reasoning_for_advance backend|_get_backend""",
    "vllm.v1.structured_output.backend_types:StructuredOutputGrammar": "accept_tokens",
    "vllm.v1.structured_output.request:StructuredOutputRequest": "grammar",
    # KV connectors.
    "vllm.config:": "set_current_vllm_config",
    "vllm.config:KVTransferConfig": """
        engine_id kv_connector kv_connector_extra_config kv_connector_module_path
        kv_load_failure_policy""",
    "vllm.distributed.kv_transfer:": "kv_transfer_state?",
    "vllm.distributed.kv_transfer.kv_transfer_state:": "_KV_CONNECTOR_AGENT",
    f"{_CONNECTORS}.base:KVConnectorBase_V1": "role set_xfer_handshake_metadata_pp_aware",
    f"{_CONNECTORS}.nixl.connector:NixlConnector": "connector_scheduler",
    f"{_CONNECTORS}.nixl.base_scheduler:NixlBaseConnectorScheduler": """
        side_channel_host side_channel_port""",
    f"{_CONNECTORS}.multi_connector:MultiConnector": "_connectors",
    f"{_CONNECTORS}.offloading_connector:OffloadingConnector": "connector_scheduler",
    f"{_CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler": "manager",
    f"{_OFFLOAD}:": "base?",
    f"{_OFFLOAD}.base:": "ReqContext StoreTrigger>=0.35",
    f"{_OFFLOAD}.base:BlockIDsLoadStoreSpec": "block_ids",
    f"{_OFFLOAD}.base:CanonicalKVCaches": "tensors",
    f"{_OFFLOAD}.base:CanonicalKVCacheTensor": "page_size_bytes",
    f"{_OFFLOAD}.base:PrepareStoreOutput": "keys_to_store store_spec",
    f"{_OFFLOAD}.base:StoreTrigger": "ON_COMPUTE>=0.35",
    f"{_OFFLOAD}.base:TransferResult": "job_id success",
    f"{_OFFLOAD}.cpu.manager:CPUOffloadingManager": """
        _free_list _num_allocated_chunks|_num_allocated_blocks _num_chunks|_num_blocks
        complete_store counts events prepare_store""",
    f"{_OFFLOAD}.cpu.spec:CPUOffloadingSpec": """
        blocks_per_chunk create_worker num_chunks|num_blocks""",
    "vllm.v1.outputs:KVConnectorOutput": "invalid_block_ids",
    "vllm.v1.outputs:ModelRunnerOutput": "kv_connector_output",
    "vllm.v1.worker.gpu.kv_connector:KVConnector": "set_disabled",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "kv_connector",
    # LMCache is installed apart. One that lacks these is refused before it parks.
    f"{_LMCACHE}.lmcache_mp_connector:LMCacheMPConnector": "worker_adapter?",
    f"{_LMCACHE}.vllm_multi_process_adapter:LMCacheMPWorkerAdapter": """
        _ensure_heartbeat_started? transfer_ctx?""",
    # Each rank's worker.
    "vllm.model_executor.layers.attention:Attention": "get_attn_backend kv_cache",
    "vllm.v1.attention.backend:AttentionBackend": "get_name",
    "vllm.platforms:": "current_platform",
    "vllm.platforms.interface:": "set_assigned_physical_gpu_ids",
    "vllm.platforms.interface:Platform": "device_type logical_device_id_to_visible_device_id",
    "vllm.utils.mem_utils:MemorySnapshot": "free_memory total_memory",
    f"{_KV}:KVCacheConfig": "kv_cache_groups kv_cache_tensors num_blocks",
    f"{_KV}:KVCacheGroup|{_KV}:KVCacheGroupSpec": """
        manager_config|kv_cache_spec block_size|kv_cache_spec layer_names""",
    f"{_KV}:KVCacheSpec": "block_size",
    f"{_KV}:MambaSpec": "num_prefill_checkpoint_blocks?",
    f"{_KV}:KVCacheGroup|{_KV}:KVCacheSpec": "prefix_cacheable>=0.32",
    f"{_KV}:KVCacheGroup|{_KV}:UniformTypeKVCacheSpecs": "kv_cache_specs",
    f"{_KV}:KVCacheTensor": "size",
    f"{_KV}:ManagerConfig": "manager_cls>=0.35",
    "vllm.v1.worker.gpu_input_batch:CachedRequestState": "output_token_ids? sampling_params?",
    "vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor": "_staged_write_contents",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner": "sampler?",
    "vllm.v1.sample.sampler:Sampler": "topk_topp_sampler?",
    "vllm.v1.worker.gpu_worker:Worker": """
        cache_config device local_rank model_runner parallel_config rank vllm_config""",
    "vllm.v1.worker.worker_base:WorkerWrapperBase": "worker",
}
