"""All that we patch in SGLang.

The hooks do not go through SGLang's own registry, which logs a hook that fails and goes on.
"""

from shadow_core.in_engine.hooks import Hook
from shadow_plugins.sglang import command, versions

_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_PROCESSOR = "sglang.srt.multimodal.processors.base_processor:BaseMultimodalProcessor"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_RECEIVER = "sglang.srt.managers.scheduler_components.request_receiver:SchedulerRequestReceiver"
_RUNNER = "sglang.srt.model_executor.model_runner"
_CACHE = "sglang.srt.mem_cache"
_TREE = f"{_CACHE}.base_prefix_cache:BasePrefixCache"
_ALLOCATOR = f"{_CACHE}.allocator"
_PAGED = f"{_ALLOCATOR}.paged:PagedTokenToKVPoolAllocator"
_STATES = f"{_ALLOCATOR}.mamba:MambaSlotAllocator"
_HOST_POOL = f"{_CACHE}.pool_host.base:HostKVCache"
_UNIFIED = versions.UNIFIED
_APART = "sglang.srt.disaggregation"
_EVENTS = f"{_APART}.kv_events:ZmqEventPublisher"
_CONFIGURATOR = f"{_CACHE}.kv_cache_configurator:KVCacheConfigurator"
_BOOTSTRAP = "sglang.srt.distributed.bootstrap"
_POOL = f"{_CACHE}.memory_pool:"
_KV_MAKERS = (
    f"{_POOL}MHATokenToKVPool._create_buffers_normal",
    f"{_POOL}MHATokenToKVPool._create_quantized_buffers",
    f"{_POOL}MHATokenToKVPoolFP4._create_buffers",
    f"{_POOL}MHATokenToKVPoolMXFP8._create_buffers",
    f"{_POOL}PageMajorMHATokenToKVPool._create_buffers",
    f"{_POOL}MLATokenToKVPool._create_buffers",
    f"{_POOL}MLATokenToKVPoolFP4._create_buffers",
    # Sparse attention's index.
    f"{_POOL}DSATokenToKVPool._create_index_buffers|{_POOL}DSATokenToKVPool._create_index_key_cache",
    f"{_POOL}MHATokenToKOnlyPool.__init__",
)

# Without the flag there are only these, and nothing that `table` imports is loaded.
COMMAND_LINE = [
    Hook("sglang.srt.server_args:ServerArgs.add_cli_args", command.add_flags),
    Hook("sglang.srt.server_args:ServerArgs.from_cli_args", command.read_flags),
]


def table() -> list[Hook]:
    from shadow_core.in_engine import hub, idling, metrics, shared_files, snapshot
    from shadow_core.in_engine.streams import frontend
    from shadow_plugins.sglang import (
        gathering,
        host_pool,
        kv_events,
        media,
        pools,
        replicas,
        resume,
        scheduler,
        server,
        sizing,
        streams,
        transfers,
        worker,
    )
    from shadow_plugins.sglang.cache import PageCache
    from shadow_plugins.sglang.checkpoints import Checkpoints
    from shadow_plugins.sglang.hierarchy import Hierarchy
    from shadow_plugins.sglang.pools import Pool
    from shadow_plugins.sglang.transfers import OwnPrompts

    return [
        *COMMAND_LINE,
        *shared_files.HOOKS,
        *idling.HOOKS,
        metrics.HOOK,
        # The HTTP server.
        Hook(
            versions.READ_CONFIG,
            snapshot.read_config,
            ("self", "file_path"),
            fires=False,
            on_demand=True,
        ),
        Hook("sglang.srt.server_args:ServerArgs.resolve_once", hub.downloading, optional=True),
        Hook("sglang.srt.server_args:PortArgs.init_new", server.choose_ports),
        Hook(f"{_MANAGER}.__init__", hub.downloading),
        *frontend.hooks(server.ROUTES),
        Hook(
            "sglang.srt.entrypoints.http_server:_freeze_gc_after_server_warmup",
            versions.skip_freezing,
            fires=False,
            optional=True,
        ),
        Hook(
            "sglang.srt.entrypoints.engine:launch_dummy_health_check_server",
            server.leave_health_to_supervisor,
            fires=False,
        ),
        Hook(f"{_MANAGER}.generate_request", streams.generate, ("self", "obj")),
        Hook(f"{_MANAGER}._tokenize_texts", streams.tokenize, ("self", "texts"), fires=False),
        Hook(f"{_MANAGER}._send_one_request", streams.send_one, ("self", "tokenized_obj")),
        Hook(f"{_MANAGER}._send_batch_request", streams.send_batch, fires=False),
        Hook(f"{_MANAGER}._handle_batch_output", streams.note_unstreamed, ("self", "recv_obj")),
        Hook(f"{_PROCESSOR}.process_mm_data_async", media.process, fires=False, one_object=True),
        # The controller of data-parallel replicas.
        Hook(
            "multiprocessing.process:BaseProcess.__init__",
            replicas.make_process,
            applies=versions.before_1_0,
        ),
        Hook(
            "sglang.srt.managers.data_parallel_controller:sock_recv",
            replicas.await_request,
            fires=False,
            applies=versions.before_1_0,
        ),
        # The scheduler.
        Hook(f"{_SCHEDULER}.__init__", scheduler.start),
        Hook(f"{_SCHEDULER}.run_event_loop", scheduler.run_loop),
        Hook(f"{_RECEIVER}._pull_raw_reqs", gathering.pull),
        Hook(
            f"{_RECEIVER}._split_work_and_control_reqs",
            replicas.keep_notice_in_replica,
            ("self", "recv_reqs"),
            fires=False,
        ),
        Hook(
            f"{_RECEIVER}._broadcast_reqs_across_ranks",
            scheduler.share_requests,
            ("self", "recv_reqs"),
        ),
        Hook(f"{_SCHEDULER}.process_input_requests", scheduler.take_requests),
        Hook(
            f"{_SCHEDULER}.get_next_batch_to_run|{_SCHEDULER}.get_next_disagg_prefill_batch_to_run",
            scheduler.plan_batch,
        ),
        Hook(f"{_SCHEDULER}.run_batch", scheduler.run_batch, ("self", "batch")),
        Hook(f"{_SCHEDULER}.process_batch_result", scheduler.finish_batch, ("self", "batch")),
        Hook(
            "sglang.srt.managers.scheduler_components.batch_result_processor"
            ":maybe_cache_unfinished_req",
            gathering.cache_prefill,
            ("req",),
            fires=False,
            applies=versions.before_1_0,
        ),
        Hook(f"{_SCHEDULER}._add_request_to_queue", scheduler.queue_request, ("self", "req")),
        Hook(
            f"{_SCHEDULER}._abort_on_queued_limit",
            resume.check_queue,
            ("self", "recv_req"),
            fires=False,
        ),
        Hook(
            "sglang.srt.sampling.penaltylib.orchestrator:BatchedPenalizerOrchestrator.__init__",
            resume.restore_penalties,
            fires=False,
            applies=versions.before_1_0,
        ),
        Hook(
            "sglang.srt.managers.scheduler_components.output_streamer:build_detokenize_header",
            resume.shorten_context,
            ("req", "output_prefix_len"),
            fires=False,
            applies=lambda: not versions.before_1_0(),
        ),
        Hook(f"{_EVENTS}._socket_setup", kv_events.leave_to_relay, fires=False),
        Hook(f"{_EVENTS}._publisher_thread", kv_events.leave_to_relay, fires=False),
        Hook(f"{_EVENTS}.publish", kv_events.publish, ("self", "events"), fires=False),
        # Disaggregation.
        Hook(
            f"{_APART}.nixl.conn:NixlKVManager.register_buffer_to_engine",
            transfers.register,
            ("self",),
            fires=False,
            optional=True,  # `transfers.prepare` requires it
        ),
        Hook(
            f"{_SCHEDULER}.get_next_disagg_decode_batch_to_run",
            scheduler.plan_decoding,
            ("self", "running_batch"),
            fires=False,
        ),
        Hook(
            f"{_APART}.decode:DecodePreallocQueue.add", OwnPrompts.add, fires=False, one_object=True
        ),
        Hook(
            f"{_APART}.decode:DecodePreallocQueue._allocatable_token_budgets",
            OwnPrompts.count_room,
            fires=False,
            one_object=True,
        ),
        Hook(
            f"{_APART}.common.conn:CommonKVManager.try_ensure_parallel_info"
            f"|{_APART}.common.conn:CommonKVReceiver._get_bootstrap_info_from_server"
            f"|{_APART}.common.conn:CommonKVReceiver.query_prefill_dp_ranks"
            f"|{_SCHEDULER}._wait_sends_drained",
            scheduler.wait_for_peer,
            fires=False,
        ),
        # Its cache, where that is kept. `PageCache.check_hooks` says which must then fire.
        Hook(f"{_ALLOCATOR}.token:TokenToKVPoolAllocator.alloc", pools.claim_taken, fires=False),
        Hook(f"{_PAGED}.alloc", pools.claim_taken, fires=False),
        Hook(f"{_PAGED}.alloc_extend", pools.claim_taken, fires=False),
        Hook(f"{_PAGED}.alloc_decode", pools.claim_taken, fires=False),
        Hook(f"{_PAGED}._release_page_ids", Pool.free_behind_claims, fires=False, one_object=True),
        Hook(versions.FINISH, PageCache.copy_and_finish, fires=False, one_object=True),
        Hook(f"{_TREE}.reset", PageCache.reset_both, fires=False, one_object=True),
        Hook(f"{_TREE}.protected_size", Pool.count_protected, fires=False, one_object=True),
        Hook(f"{_TREE}.full_protected_size", Pool.count_full, fires=False, one_object=True),
        Hook(versions.WINDOW_PROTECTED, Pool.count_window, fires=False, one_object=True),
        Hook(
            f"{_SCHEDULER}.get_num_allocatable_reqs",
            Checkpoints.limit_admissions,
            fires=False,
            one_object=True,
        ),
        Hook(versions.STATE_CACHED, PageCache.copy_inserted, fires=False, one_object=True),
        Hook(f"{_STATES}._do_alloc", Checkpoints.allocate, fires=False, one_object=True),
        Hook(f"{_UNIFIED}.mamba_protected_size", Pool.count_states, fires=False, one_object=True),
        Hook(
            f"{_UNIFIED}.mamba_evictable_size",
            Checkpoints.count_evictable,
            fires=False,
            one_object=True,
        ),
        Hook(
            "sglang.srt.managers.scheduler_components.flush_wrapper"
            ":SchedulerFlushWrapper._flush_cache",
            PageCache.flush_unless_fenced,
            fires=False,
            one_object=True,
        ),
        # Its hierarchical cache.
        Hook(f"{_HOST_POOL}.__init__", host_pool.make, fires=False),
        Hook(
            f"{_CACHE}.pool_host.common:HostTensorAllocator.allocate",
            host_pool.allocate,
            ("self", "dims", "dtype", "device"),
            fires=False,
        ),
        Hook(f"{_HOST_POOL}.alloc", Hierarchy.claim, fires=False, one_object=True),
        Hook(f"{_HOST_POOL}.clear", Hierarchy.clear, fires=False, one_object=True),
        Hook(f"{_UNIFIED}._execute_kv_backup", Hierarchy.offload, fires=False, one_object=True),
        Hook(
            f"{_UNIFIED}._finish_write_through_ack", Hierarchy.record, fires=False, one_object=True
        ),
        # The model runner, in the scheduler's process.
        Hook(f"{_BOOTSTRAP}:init_parallel_runtime", worker.wait_for_turn, optional=True),
        Hook(f"{_RUNNER}:ModelRunner.__init__", worker.start),
        Hook(f"{_BOOTSTRAP}:_check_tp_memory_balance", sizing.check_balance, fires=False),
        Hook(
            f"{_RUNNER}_components.cuda_graph_setup:should_skip_auto_prefill_cuda_graph_for_memory",
            sizing.by_least_memory,
            ("available_memory_gb",),
            fires=False,
            applies=versions.before_1_0,
        ),
        Hook(f"{_RUNNER}:load_model_with_memory_saver", worker.load_model),
        Hook(
            "sglang.srt.model_loader.loader:DefaultModelLoader.load_weights_and_postprocess",
            worker.load_weights,
            ("model",),
            fires=False,
        ),
        Hook(
            "sglang.srt.models.llama:LlamaForCausalLM.load_weights",  # or any other model's
            worker.read_checkpoint,
            fires=False,
            one_object=True,
        ),
        Hook(
            f"{_CONFIGURATOR}._profile_available_bytes",
            sizing.kv_budget,
            ("self", "pre_model_load_memory"),
        ),
        Hook(f"{_CONFIGURATOR}._handle_max_mamba_cache", sizing.size_states, fires=False),
        Hook(
            "sglang.srt.layers.sampler:Sampler.forward",
            worker.sample,
            ("self", "logits_output", "sampling_info"),
            fires=False,
        ),
        Hook(f"{_POOL}MambaPool.__init__", worker.allocate_states, fires=False),
        *(Hook(maker, worker.allocate_kv, fires=False) for maker in _KV_MAKERS),
    ]
