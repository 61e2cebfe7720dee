"""All that we patch in vLLM."""

from shadow_core.in_engine.hooks import Hook
from shadow_plugins.vllm import command, versions

_CORE = "vllm.v1.engine.core"
_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_POOL = "vllm.v1.core.block_pool:BlockPool"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_BUFFERS = "vllm.v1.worker.gpu.buffer_utils"
_LOADERS = "vllm.model_executor.model_loader"
_OUTPUTS = "vllm.v1.engine.output_processor"
_COLLECTOR = f"{_OUTPUTS}:RequestOutputCollector"
_RING = "vllm.distributed.device_communicators.shm_object_storage"
_EVENTS = "vllm.distributed.kv_events:ZmqEventPublisher"
_CLIENT = "vllm.v1.engine.core_client:AsyncMPClient"
_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
_CONNECTOR = f"{_CONNECTORS}.v1.base:KVConnectorBase_V1"
_FILES = f"{_CONNECTORS}.v1.example_connector:ExampleConnector"
_HOST_SPEC = "vllm.v1.kv_offload.cpu.spec:CPUOffloadingSpec"
_HOST_MANAGER = "vllm.v1.kv_offload.cpu.manager:CPUOffloadingManager"
_HOST_COPIER = "vllm.v1.kv_offload.cpu.gpu_worker:CPUOffloadingWorker"
_REGISTER = "|".join(
    f"{_CONNECTOR}.{name}"
    for name in ("register_kv_caches", "register_cross_layers_kv_cache", "set_host_xfer_buffer_ops")
)

# Without the flag there are only these, and nothing that `table` imports is loaded.
COMMAND_LINE = [
    Hook("vllm.engine.arg_utils:EngineArgs.add_cli_args", command.add_flags),
    Hook("vllm.entrypoints.cli.serve:ServeSubcommand.validate", command.validate),
]


def table() -> list[Hook]:
    from shadow_core.in_engine import capturing, idling, metrics, shared_files, snapshot
    from shadow_core.in_engine.keeper_link import guarded
    from shadow_core.in_engine.streams import frontend
    from shadow_plugins.vllm import (
        connectors,
        file_store,
        kv_events,
        layout,
        media,
        offloaded_chunks,
        rank_connector,
        resume,
        scheduler,
        server,
        standby_tokens,
        streams,
        worker,
    )
    from shadow_plugins.vllm.connectors import Connection
    from shadow_plugins.vllm.offloading import Offloading
    from shadow_plugins.vllm.replay import Replay, abort

    return [
        *COMMAND_LINE,
        *shared_files.HOOKS,
        *idling.HOOKS,
        Hook(
            "vllm.utils.network_utils:_get_open_port",
            layout.choose_port,
            ("start_port",),
            fires=False,
        ),
        # The API server.
        Hook(
            "vllm.utils.argparse_utils:FlexibleArgumentParser.load_config_file",
            snapshot.read_config,
            ("self", "file_path"),
            fires=False,
        ),
        metrics.HOOK,
        Hook("vllm.entrypoints.cli.serve:ServeSubcommand.cmd", server.run),
        *frontend.hooks(server.ROUTES),
        Hook("vllm.renderers.base:BaseRenderer.__init__", streams.make_renderer),
        Hook(versions.TOKENIZE, streams.tokenize, fires=False, one_object=True),
        Hook(f"{_RING}:SingleWriterShmObjectStorage.put", media.put, fires=False, on_demand=True),
        Hook("vllm.v1.engine.async_llm:AsyncLLM.generate", streams.generate, fires=False),
        Hook("vllm.v1.engine.async_llm:AsyncLLM.add_request", streams.add_request),
        Hook(
            "vllm.v1.engine.async_llm:AsyncLLM.check_admission",
            streams.check_admission,
            fires=False,
            optional=True,
        ),
        Hook(f"{_CLIENT}.__init__", streams.make_client),
        Hook(f"{_CLIENT}.add_request_async", streams.submit, one_object=True),
        Hook(
            f"{_OUTPUTS}:OutputProcessor.process_outputs",
            streams.record,
            ("self", "engine_core_outputs"),
        ),
        Hook(f"{_OUTPUTS}:OutputProcessor.propagate_error", server.propagate_error, fires=False),
        Hook(f"{_COLLECTOR}.get_nowait", Replay.take_now, fires=False, one_object=True),
        Hook(f"{_COLLECTOR}.get", Replay.take, fires=False, one_object=True),
        Hook(f"{_CLIENT}.abort_requests_async", abort, fires=False, one_object=True),
        # The engine core.
        Hook(f"{_CORE}:EngineCore._initialize_kv_caches", scheduler.make_core),
        Hook(f"{_CORE}:EngineCoreProc.run_busy_loop", scheduler.run_loop, one_object=True),
        Hook(
            f"{_CORE}:EngineCoreProc._handle_client_request",
            scheduler.handle_request,
            one_object=True,
        ),
        # vLLM outlives these threads, and then its requests wait for ever.
        Hook(f"{_CORE}:EngineCoreProc.process_input_sockets", guarded),
        Hook(f"{_CORE}:EngineCoreProc.process_output_sockets", guarded),
        Hook(f"{_CORE}:EngineCore.preprocess_add_request", resume.restore_request),
        Hook(f"{_SCHEDULER}.schedule", scheduler.schedule),
        Hook(
            f"{_SCHEDULER}.update_from_output",
            scheduler.finish_step,
            ("self", "scheduler_output", "model_runner_output"),
        ),
        Hook(versions.GRAMMAR_READY, resume.restore_grammar, ("self", "request"), fires=False),
        Hook(
            "vllm.v1.structured_output:StructuredOutputManager.grammar_init",
            scheduler.choose_grammar_backend,
            ("self", "request"),
            fires=False,
        ),
        Hook(f"{_EVENTS}._socket_setup", kv_events.leave_to_relay, fires=False),
        Hook(f"{_EVENTS}._publisher_thread", kv_events.leave_to_relay, fires=False),
        Hook(f"{_EVENTS}.publish", kv_events.publish, ("self", "events"), fires=False),
        # The journal's. Where it is kept, the scheduler checks that they fire.
        Hook(f"{_POOL}.get_new_blocks", scheduler.get_new_blocks, fires=False),
        Hook(
            f"{_POOL}._insert_block_hash",
            scheduler.insert_hash,
            ("self", "block_hash_with_group_id", "block", "num_tokens"),
            fires=False,
        ),
        Hook(
            f"{_POOL}._remove_cached_block_hashes",
            scheduler.remove_hashes,
            ("self", "block"),
            fires=False,
            one_object=True,
        ),
        Hook(f"{_POOL}.reset_prefix_cache", scheduler.reset, fires=False),
        Hook(
            "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.find_longest_cache_hit",
            scheduler.find_hit,
            fires=False,
            one_object=True,
        ),
        # KV connectors.
        Hook(
            f"{_CONNECTORS}.factory:KVConnectorFactory.create_connector",
            connectors.create,
            fires=False,
        ),
        Hook(
            f"{_CONNECTOR}.set_xfer_handshake_metadata_pp_aware",
            connectors.introduce_ranks,
            fires=False,
            one_object=True,
        ),
        Hook(_REGISTER, rank_connector.register, fires=False, one_object=True),
        Hook(f"{_SCHEDULER}._connector_finished", Connection.lend, fires=False, one_object=True),
        Hook(f"{_SCHEDULER}._free_blocks", Connection.take_back, fires=False, one_object=True),
        Hook(
            f"{_FILES}._generate_foldername_debug",
            file_store.name_folder,
            fires=False,
            one_object=True,
        ),
        Hook(f"{_FILES}.wait_for_save", file_store.finish_saves, fires=False, one_object=True),
        Hook(
            f"{_FILES}.get_num_new_matched_tokens",
            file_store.count_hits,
            fires=False,
            one_object=True,
        ),
        Hook(
            f"{_HOST_SPEC}._uses_shared_region",
            offloaded_chunks.keep_ranks_apart,
            fires=False,
            optional=True,
        ),
        Hook(
            f"{_HOST_SPEC}.create_worker",
            offloaded_chunks.create_copier,
            ("self", "kv_caches"),
            fires=False,
            optional=True,
        ),
        Hook(
            f"{_HOST_COPIER}.submit_store",
            offloaded_chunks.begin_store,
            fires=False,
            one_object=True,
        ),
        Hook(
            f"{_HOST_COPIER}.get_finished",
            offloaded_chunks.end_copies,
            fires=False,
            one_object=True,
        ),
        Hook(
            f"{_HOST_MANAGER}.prepare_store", Offloading.prepare_store, fires=False, one_object=True
        ),
        Hook(f"{_HOST_MANAGER}.reset_cache", Offloading.reset, fires=False, one_object=True),
        # Each rank's worker.
        capturing.HOOK,
        Hook("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", worker.init_device),
        Hook("vllm.v1.worker.gpu_worker:request_memory", worker.request_memory, fires=False),
        Hook(f"{_LOADERS}.base_loader:BaseModelLoader.load_model", worker.load_model),
        Hook(
            f"{_LOADERS}.default_loader:DefaultModelLoader.load_weights",
            worker.load_weights,
            ("self", "model", "model_config"),
            fires=False,
        ),
        Hook(
            f"{_WORKER}.determine_available_memory", worker.kv_budget, fires=False, one_object=True
        ),
        Hook(f"{_WORKER}.initialize_from_config", worker.allocate_kv, ("self", "kv_cache_config")),
        Hook(f"{_WORKER}.execute_model", worker.execute, ("self", "scheduler_output")),
        Hook(
            f"{_BUFFERS}:StagedWriteTensor.stage_write",
            standby_tokens.stage,
            ("self", "index", "start", "x"),
            fires=False,
            optional=True,
        ),
        Hook(f"{_BUFFERS}:async_tensor_h2d", standby_tokens.upload, fires=False, optional=True),
        Hook(f"{_WORKER}.sample_tokens", guarded, fires=False),
        Hook(
            "vllm.v1.worker.gpu_input_batch:CachedRequestState.__init__",
            resume.restore_runner_state,
            fires=False,
            applies=versions.has_first_runner,
        ),
    ]
