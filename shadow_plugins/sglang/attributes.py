"""What we rely on in SGLang besides the targets of our hooks.

`shadow_core/in_engine/attributes.py` explains the notation.
"""

_SRT = "sglang.srt"
_MANAGERS = f"{_SRT}.managers"
_MADE = "MultimodalProcessorOutput"
_CACHE = f"{_SRT}.mem_cache"
_PENALTIES = f"{_SRT}.sampling.penaltylib"
_TREE = "dec_lock_ref disable evict evictable_size inc_lock_ref insert req_to_token_pool"
_EVENTS = f"{_SRT}.disaggregation.kv_events"
_ALLOCATOR = "device free_pages get_kvcache need_sort page_size size"

ATTRIBUTES = {
    # The command line.
    f"{_SRT}:": "plugins?",
    f"{_SRT}.plugins:": "load_plugins",
    f"{_SRT}.server_args:": "ServerArgs prepare_server_args",
    f"{_SRT}.server_args:PortArgs": "nccl_port",
    # The HTTP server.
    f"{_MANAGERS}.io_struct:": "AbortReq FreezeGCReq",
    f"{_MANAGERS}.io_struct:BatchStrOutput": "dp_ranks rids",
    f"{_MANAGERS}.io_struct:GenerateReqInput": """
        batch_size bootstrap_host bootstrap_port bootstrap_room contains_mm_input is_single
        normalize_batch_and_arguments parallel_sample_num rid stream""",
    f"{_MANAGERS}.io_struct:TokenizedGenerateReqInput": """
        input_ids return_logprob rid routed_dp_rank sampling_params""",
    f"{_MANAGERS}.tokenizer_manager:ReqState": "finished output_ids text",
    f"{_MANAGERS}.tokenizer_manager:TokenizerManager": """
        _dispatch_to_scheduler _tokenize_one_request abort_request mm_processor rid_to_state
        server_args tokenizer""",
    f"{_SRT}.multimodal.processors.base_processor:BaseMultimodalProcessor": """
        finalize_cache_identities>=1""",
    f"{_MANAGERS}.req_types:MultimodalDataItem|{_MANAGERS}.schedule_batch:MultimodalDataItem": """
        is_valid set_pad_value""",
    f"{_MANAGERS}.req_types:{_MADE}|{_MANAGERS}.schedule_batch:{_MADE}": "mm_items",
    f"{_SRT}.sampling.sampling_params:SamplingParams": """
        custom_params max_new_tokens min_new_tokens skip_special_tokens stop_regex_strs""",
    f"{_SRT}.server_args:ServerArgs": """
        keep_mm_feature_on_device<1 max_mamba_cache_size<1 mm_feature_transport<1
        resolved_dict>=1""",
    f"{_SRT}.arg_groups.fields.schedule:Schedule": """
        launches_before_result>=1 max_mamba_cache_size>=1""",
    f"{_SRT}.entrypoints.openai.serving_chat:OpenAIServingChat": """
        reasoning_parser tool_call_parser""",
    "starlette.applications:Starlette": "state? openai_serving_chat?",
    # The scheduler and its requests.
    f"{_MANAGERS}.scheduler:Scheduler": """
        batch_result_processor enable_overlap<1 flush_cache flush_wrapper forward_stream_ctx
        chunked_req disagg_decode_prealloc_queue disaggregation_mode get_next_batch_to_run
        handle_freeze_gc kv_events_publisher last_batch new_token_ratio_tracker
        is_fully_idle is_hybrid_ssm running_batch spec_algorithm token_to_kv_pool_allocator
        tp_worker tree_cache waiting_queue""",
    f"{_MANAGERS}.schedule_policy:": "CLIP_MAX_NEW_TOKENS<1",
    f"{_MANAGERS}.scheduler_components.new_token_ratio_tracker:NewTokenRatioTracker": "current min",
    f"{_MANAGERS}.scheduler_components.prefill_admission:": "CLIP_MAX_NEW_TOKENS>=1",
    f"{_MANAGERS}.scheduler_components.request_list:IndexedReqList": "kind>=1 reorder>=1",
    f"{_SRT}.layers.logits_processor:LogitsProcessorOutput": "next_token_logits",
    f"{_SRT}.sampling.sampling_batch_info:SamplingBatchInfo": "facts>=1 is_all_greedy<1",
    f"{_SRT}.sampling.sampling_batch_info:SamplingFacts": "all_greedy>=1",
    f"{_MANAGERS}.scheduler_components.batch_result_processor:SchedulerBatchResultProcessor": """
        _maybe_update_reasoning_tokens""",
    f"{_MANAGERS}.schedule_batch:ScheduleBatch": """
        batch_is_full extend_num_tokens forward_mode hicache_consumer_index reqs seq_lens_cpu
        spec_algorithm""",
    f"{_MANAGERS}.req:Req|{_MANAGERS}.schedule_batch:Req": """
        extra_key finished grammar input_embeds input_logprob_sent is_retracted logprob
        logprob_start_len multimodal_inputs origin_input_ids output_ids positional_embed_overrides
        kv_committed_len|kv mamba_pool_idx|kv req_pool_idx|kv
        reasoning_tokens retracted_stain retraction_count return_logprob send_token_offset
        cur_decode_ids_len<1 read_offset<1 surr_and_decode_ids<1 surr_offset<1
        bootstrap_host bootstrap_port time_stats
        sampling_params rid set_finish_with_abort skip_radix_cache_insert to_finish
        bidir_prefix_len>=1 bind_multimodal_cache_namespace>=1 cache_salt>=1
        media_prefix_enabled>=1 media_prefix_identity>=1 mm_cache_proof>=1""",
    f"{_MANAGERS}.incremental_detokenize:DetokenizeHeader": "prompt_tail_ids>=1",
    f"{_SRT}.multimodal.cache.prefix_identity:MediaPrefixIdentity": "boundaries>=1",
    f"{_MANAGERS}.req:ReqKvInfo": "kv_committed_len>=1 mamba_pool_idx>=1 req_pool_idx>=1",
    f"{_MANAGERS}.req:ReqLogprob|{_MANAGERS}.schedule_batch:ReqLogprob": """
        input_token_logprobs_idx input_token_logprobs_val output_token_ids_logprobs_idx
        output_token_ids_logprobs_val output_token_logprobs_idx output_token_logprobs_val
        output_top_logprobs_idx output_top_logprobs_val token_ids_logprob top_logprobs_num""",
    f"{_SRT}.constrained.base_grammar_backend:BaseGrammarObject": "accept_token",
    f"{_SRT}.model_executor.forward_mode:ForwardMode"
    f"|{_SRT}.model_executor.forward_batch_info:ForwardMode": "is_decode is_extend",
    f"{_SRT}.speculative.spec_info:SpeculativeAlgorithm": "NONE is_none name?",
    f"{_PENALTIES}.orchestrator:BatchedPenalizerOrchestrator": """
        device<1 is_required<1 penalizers<1 reqs<1""",
    f"{_PENALTIES}:BatchedFrequencyPenalizer": """
        cumulated_frequency_penalties<1 frequency_penalties<1""",
    f"{_PENALTIES}:BatchedMinNewTokensPenalizer": "len_output_tokens<1",
    f"{_PENALTIES}:BatchedPresencePenalizer": "cumulated_presence_penalties<1 presence_penalties<1",
    f"{_PENALTIES}:BatchedRepetitionPenalizer": """
        cumulated_repetition_penalties<1 repetition_penalties<1""",
    # Its cache.
    f"{_CACHE}.allocator.token:TokenToKVPoolAllocator": _ALLOCATOR,
    f"{_CACHE}.allocator.paged:PagedTokenToKVPoolAllocator": _ALLOCATOR,
    f"{_CACHE}.allocator.swa:SWATokenToKVPoolAllocator": """
        full_attn_allocator full_to_swa_index_mapping swa_attn_allocator""",
    f"{_CACHE}.base_prefix_cache:": "EvictParams InsertParams MatchPrefixParams",
    f"{_CACHE}.base_prefix_cache:EvictParams": "mamba_num num_tokens",
    f"{_CACHE}.base_prefix_cache:IncLockRefResult": "to_dec_params",
    f"{_CACHE}.base_prefix_cache:MatchResult": "best_match_node device_indices<1",
    f"{_CACHE}.base_prefix_cache:InsertParams": """
        key mamba_value prev_prefix_len set_evicted_seqlen>=1 swa_evicted_seqlen<1 value""",
    f"{_CACHE}.base_prefix_cache:InsertResult": """
        inserted_host_node last_device_node mamba_exist prefix_len""",
    f"{_CACHE}.memory_pool:ReqToTokenPool": "req_to_token",
    f"{_CACHE}.radix_cache:": "RadixKey",
    f"{_CACHE}.radix_cache:RadixCache": f"{_TREE} is_eagle match_prefix",
    f"{_CACHE}.radix_cache:RadixKey.__init__": "extra_key is_bigram",
    f"{_CACHE}.unified_cache.component_type:": "ComponentType",
    f"{_CACHE}.unified_cache.component_type:ComponentType": "MAMBA SWA",
    f"{_CACHE}.unified_cache.unified_tree_core:UnifiedTreeCore": """
        collect_full_device_indices commit_backup finish_write_through insert_host is_eagle
        mamba_evictable_size node_by_id""",
    f"{_CACHE}.unified_radix_cache:UnifiedRadixCache": f"""
        {_TREE} all_mamba_values_flatten components is_write_back match_prefix
        ongoing_write_through page_size root_node_handle tree_core""",
    # The hierarchical cache.
    f"{_CACHE}.pool_host:": "base?",
    f"{_CACHE}.pool_host.base:": "HICACHE_HOST_MEMORY_RESERVE_BYTES<1 host_memory_budget_scope>=1",
    f"{_CACHE}.pool_host.base:HostKVCache": """
        available_size free free_slots layout page_num size slot_used""",
    f"{_CACHE}.radix_cache:RadixKey": "child_key extra_key is_bigram page_aligned token_ids",
    f"{_CACHE}.unified_cache.unified_tree_core:UnifiedTreeNode": """
        backuped children component_data id key parent""",
    f"{_CACHE}.unified_cache.components.tree_component:ComponentData"
    f"|{_CACHE}.unified_cache.components.base:ComponentData": "host_value",
    # KV events.
    f"{_SRT}.disaggregation:": "kv_events?",
    f"{_EVENTS}:": "AllBlocksCleared BlockRemoved KVEventBatch KVEventsConfig ZmqEventPublisher",
    f"{_EVENTS}:BlockStored": "block_hashes block_size medium parent_block_hash token_ids",
    f"{_EVENTS}:KVEventBatch": "attn_dp_rank events",
    f"{_EVENTS}:KVEventsConfig": """
        bind>=1 buffer_steps endpoint from_cli hwm max_queue_size publisher replay_endpoint
        topic""",
    f"{_EVENTS}:ZmqEventPublisher": "offset_endpoint_port",
    f"{_CACHE}.base_prefix_cache:BasePrefixCache": "take_events",
    f"{_MANAGERS}.scheduler_components.kv_events_publisher:SchedulerKvEventsPublisher": """
        kv_events_config""",
    # Disaggregation.
    f"{_SRT}.disaggregation.common.conn:CommonKVManager": "_handle_node_failure",
    f"{_SRT}.disaggregation.decode:DecodePreallocQueue": "kv_manager",
    f"{_SRT}.disaggregation.utils:DisaggregationMode": "value?",
    f"{_SRT}.environ:": "envs",
    f"{_SRT}.environ:Envs": """
        SGLANG_MM_BUFFER_SIZE_MB SGLANG_MM_FEATURE_CACHE_MB
        SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE""",
    f"{_MANAGERS}.io_struct:AbortReq": "abort_all rid",
    f"{_MANAGERS}.schedule_batch:": "FINISH_ABORT",
    f"{_MANAGERS}.scheduler_components.request_list:": "move>=1",
    f"{_SRT}.observability.req_time_stats:SchedulerReqTimeStats": "set_wait_queue_entry_time",
    f"{_SRT}.utils.network:": "NetworkAddress",
    f"{_SRT}.utils.network:NetworkAddress": "to_host_port_str",
    # Recurrent state.
    f"{_CACHE}.allocator.mamba:MambaSlotAllocator": "alloc device free free_slots size",
    f"{_CACHE}.memory_pool:HybridLinearKVPool": "full_kv_pool",
    f"{_CACHE}.memory_pool:HybridReqToTokenPool": "mamba_allocator mamba_ckpt_pool mamba_pool",
    f"{_CACHE}.memory_pool:MambaPool": "_slot_siblings>=1 copy_from mamba_cache",
    f"{_CACHE}.memory_pool:MambaPool.State": "conv replayssm_g temporal",
    f"{_CACHE}.memory_pool:MambaPool.__init__": "cache_params envelope_layout",
    f"{_CACHE}.unified_cache.components.mamba_component:MambaComponent"
    f"|{_CACHE}.unified_cache.components.mamba:MambaComponent": "mamba_cache_chunk_size",
    f"{_SRT}.configs.mamba_utils:BaseLinearStateParams": "mamba_cache_per_req",
    f"{_SRT}.configs.mamba_utils:Mamba2CacheParams": "shape",
    f"{_SRT}.configs.mamba_utils:Mamba2StateShape": "conv temporal",
    f"{_SRT}.configs.qwen3_next:Qwen3NextConfig": "mamba2_cache_params",
    # The model runner.
    f"{_MANAGERS}.tp_worker:TpModelWorker": "model_runner",
    f"{_SRT}.model_executor.model_runner:ModelRunner": "attn_backend",
    f"{_CACHE}.memory_pool:MHATokenToKVPool": "is_quantized_kv_cache k_buffer size v_buffer",
    f"{_CACHE}.memory_pool:MHATokenToKOnlyPool": "k_buffer size",
    f"{_CACHE}.memory_pool:MiniMaxSparseKVPool": "index_k_pool index_kv_pool main_pool",
    f"{_CACHE}.memory_pool:DSATokenToKVPool": "index_k_with_scale_buffer index_kpool>=1",
    f"{_CACHE}.memory_pool:MLATokenToKVPool": "kv_buffer size",
    f"{_SRT}.configs.model_config:ModelConfig": """
        context_len hf_config hf_text_config hidden_size is_multimodal model_path quantization""",
    f"{_SRT}.entrypoints.openai.serving_responses:OpenAIServingResponses": """
        background_tasks call_store? create_responses msg_store response_store response_store_lock
        tool_server""",
    f"{_SRT}.entrypoints.openai.protocol:ResponsesRequest": "background request_id stream",
    f"{_SRT}.entrypoints.openai.protocol:ResponsesResponse": "created_at error status",
    "transformers:PretrainedConfig": "_commit_hash? to_dict?",
    f"{_SRT}.model_executor.model_runner:ModelRunner.__init__": """
        gpu_id is_draft_worker mem_fraction_static model_config ps<1 server_args""",
    f"{_SRT}.model_executor.model_runner:load_model_with_memory_saver": """
        is_draft_worker model_config""",
    f"{_SRT}.model_executor.model_runner_components.load_model_utils:LoadedModel": "model",
    f"{_CACHE}.kv_cache_configurator:KVCacheConfigurator": """
        _handle_max_mamba_cache mambaish_config model_config server_args""",
    f"{_SRT}.runtime_context:": "get_device get_parallel get_schedule",
    f"{_SRT}.distributed.parallel_state_wrapper:ParallelState": """
        attn_dp_size<1 dp_rank<1 pp_rank<1 pp_size<1 tp_rank<1 tp_size<1""",
    f"{_SRT}.distributed.bootstrap:init_parallel_runtime": "device>=1",
}
