"""The contract with Lightning and torch: every private name that we use, and every method that we wrap.

When a new version of either fails here, search the package for the name to find what must change.
"""

import ast
import inspect
import pkgutil
import re

import pytest

from lightning_dp.loop.hooks import ORDER
from tests.project.test_structure import TREES

# Each owner, then its names. Lightning's methods are given with their parameters.
CONTRACT = """
lightning.fabric.utilities.data: _auto_add_worker_init_fn
lightning.fabric.utilities.distributed._DatasetSamplerWrapper: _sampler _sampler_list
lightning.fabric.utilities.optimizer: _optimizers_to_device
lightning.fabric.utilities.types: _PATH
lightning.pytorch.Callback: on_exception(trainer,pl_module,exception)
    on_train_batch_end(trainer,pl_module,outputs,batch,batch_idx)
    on_train_batch_start(trainer,pl_module,batch,batch_idx) on_train_epoch_end(trainer,pl_module)
    on_train_epoch_start(trainer,pl_module)
lightning.pytorch.LightningModule: _current_fx_name _trainer
lightning.pytorch.Trainer: _accelerator_connector _checkpoint_connector _data_connector _logger_connector
    _results _signal_connector save_checkpoint(filepath,weights_only,storage_options)
lightning.pytorch.callbacks.EarlyStopping: _run_early_stopping_check(trainer) _validate_condition_metric(logs)
lightning.pytorch.callbacks.LearningRateFinder: _early_exit
lightning.pytorch.callbacks.ModelCheckpoint: _ModelCheckpoint__resolve_ckpt_dir(trainer)
    _find_last_checkpoints(trainer) _fs _last_checkpoint_saved _last_global_step_saved _last_time_checked
    _link_checkpoint(trainer,filepath,linkpath) _monitor_candidates(trainer)
    _remove_checkpoint(trainer,filepath) _save_checkpoint(trainer,filepath)
    _save_last_checkpoint(trainer,monitor_candidates) _save_topk_checkpoint(trainer,monitor_candidates)
    _train_time_interval file_exists(filepath,trainer)
lightning.pytorch.callbacks.WeightAveraging: _average_model
lightning.pytorch.cli.LightningCLI: _subcommand_method_arguments
lightning.pytorch.core.hooks.ModelHooks: on_train_batch_end(outputs,batch,batch_idx)
    on_train_batch_start(batch,batch_idx)
lightning.pytorch.loggers.CSVLogger: _experiment
lightning.pytorch.loops._AutomaticOptimization: _make_backward_fn(optimizer)
    _make_zero_grad_fn(batch_idx,optimizer) _optimizer_step(batch_idx,train_step_and_backward_closure)
    _skip_backward _training_step(kwargs) run(optimizer,batch_idx,kwargs)
lightning.pytorch.loops._EvaluationLoop: _combined_loader _data_fetcher
    _evaluation_step(batch,batch_idx,dataloader_idx,dataloader_iter) _is_sequential _max_batches
    _on_after_fetch() _on_before_fetch() _results _store_dataloader_outputs()
    increment_progress_to_evaluation_end() on_run_end() on_run_start() reset() run(args,kwargs) setup_data()
lightning.pytorch.loops._FitLoop: _can_stop_early _combined_loader _combined_loader_states_to_load
    _data_fetcher _last_train_dl_reload_epoch _last_val_time _load_combined_loader_states() _restarting
    _results _should_accumulate() _skip_backward _val_check_time_interval on_advance_end() on_run_end()
    on_run_start() reset() run() setup_data()
lightning.pytorch.loops._ManualOptimization: _restarting run(kwargs)
lightning.pytorch.loops._PredictionLoop: _combined_loader _data_fetcher _on_after_fetch() _on_before_fetch()
    _restarting _results on_run_end() setup_data()
lightning.pytorch.loops._TrainingEpochLoop: _batches_that_stepped _broadcast_sigterm_tensor()
    _get_monitor_value(key) _num_ready_batches_reached() _on_after_fetch() _on_before_fetch() _results
    _should_accumulate() _should_check_val_fx(data_fetcher) advance(data_fetcher) on_advance_end(data_fetcher)
    on_run_start(data_fetcher) reset() run(data_fetcher)
lightning.pytorch.loops.fetchers: _DataLoaderIterDataFetcher
lightning.pytorch.loops.loop._Loop: _load_from_state_dict(state_dict,prefix) _restarting
lightning.pytorch.plugins.Precision: clip_grad_by_norm(optimizer,clip_val)
    clip_grad_by_value(optimizer,clip_val) clip_gradients(optimizer,clip_val,gradient_clip_algorithm)
lightning.pytorch.strategies.DDPStrategy: _ddp_comm_hook _get_process_group_backend() _start_method _timeout
lightning.pytorch.strategies.ParallelStrategy: _layer_sync
lightning.pytorch.strategies.Strategy: _configure_launcher() _launcher _optimizers
    batch_to_device(batch,device,dataloader_idx) broadcast(obj,src)
    optimizer_step(optimizer,closure,model,kwargs) save_checkpoint(checkpoint,filepath,storage_options)
    post_backward(closure_loss) training_step(args,kwargs)
lightning.pytorch.strategies.launchers: _MultiProcessingLauncher _SubprocessScriptLauncher
lightning.pytorch.strategies.launchers._MultiProcessingLauncher: _collect_rank_zero_results(trainer,results)
    _recover_results_in_main_process(worker_output,trainer)
    _wrapping_function(process_idx,trainer,function,args,kwargs,return_queue,global_states)
lightning.pytorch.strategies.launchers._SubprocessScriptLauncher: _call_children_scripts()
lightning.pytorch.strategies.launchers.subprocess_script: _basic_subprocess_cmd()
lightning.pytorch.trainer.call: _call_callback_hooks _call_lightning_module_hook _call_strategy_hook
lightning.pytorch.trainer.connectors.checkpoint_connector._CheckpointConnector: _hpc_resume_path
    _parse_ckpt_path(state_fn,ckpt_path,model_provided,model_connected)
lightning.pytorch.trainer.connectors.data_connector._DataConnector:
    _prepare_dataloader(dataloader,shuffle,mode) prepare_data()
lightning.pytorch.trainer.connectors.logger_connector._LoggerConnector: _callback_metrics _logged_metrics
    epoch_end_reached() on_batch_start(batch,dataloader_idx) on_epoch_end()
lightning.pytorch.trainer.connectors.logger_connector.result._ResultCollection:
    log(fx,name,value,prog_bar,logger,on_step,on_epoch,reduce_fx,enable_graph,sync_dist,sync_dist_fn,sync_dist_group,add_dataloader_idx,batch_size,metric_attribute,rank_zero_only)
    metrics(on_step)
lightning.pytorch.trainer.connectors.logger_connector.result._ResultMetric: _computed _forward_cache
lightning.pytorch.trainer.connectors.signal_connector._SignalConnector: _sigterm_notifier_fn(signum,_)
    _slurm_sigusr_handler_fn(signum,_)
lightning.pytorch.tuner.lr_finder: _LRCallback
lightning.pytorch.utilities.CombinedLoader: _iterator _load_state_dicts(states) _spec
lightning.pytorch.utilities.exceptions: _TunerExitException
torch: _C _add_batch_dim _amp_foreach_non_finite_check_and_unscale_ _foreach_add _foreach_add_
    _foreach_addcmul_ _foreach_clamp_max_ _foreach_clamp_min_ _foreach_copy_ _foreach_div_ _foreach_lerp_
    _foreach_mul _foreach_mul_ _foreach_norm _foreach_reciprocal_ _foreach_sqrt _foreach_sub_ _foreach_zero_
    _functorch _has_compatible_shallow_copy_type _chunk_cat
torch.Tensor: _backward_hooks _base _cdata _make_wrapper_subclass _nnz _post_accumulate_grad_hooks _use_count
    _make_subclass _values
torch.UntypedStorage: _swap_data_ptr_
torch._C: _AutoDispatchBelowADInplaceOrView
    _DisableAutocast _DisableFuncTorch _ExcludeDispatchKeyGuard _SetExcludeDispatchKeyGuard
    _are_functorch_transforms_active _autograd _current_autograd_node _current_graph_task_id
    _disabled_torch_function_impl _error_if_any_worker_fails _has_storage _is_alias_of _set_neg
    _set_worker_signal_handlers _storage_Use_Count
torch._C._autograd: _saved_tensors_hooks_is_enabled _top_saved_tensors_default_hooks
torch._C._dynamo: eval_frame
torch._C._dynamo.eval_frame: _FrameAction _FrameExecStrategy
torch._ops.OpOverload: _schema
torch._subclasses.fake_tensor: UnsupportedFakeTensorException
torch._dynamo: callback_handler
torch._dynamo.decorators: skip
torch._dynamo.eval_frame.OptimizedModule: _orig_mod
torch._functorch: config eager_transforms vmap
torch._functorch.eager_transforms: _wrap_for_grad
torch._functorch.pyfunctorch: temporarily_clear_interpreter_stack
torch._guards: CompileContext
torch.amp.GradScaler: _per_optimizer_states _unscale_grads_
torch.autograd: _engine_run_backward
torch.autograd.Variable: _execution_engine
torch.autograd.forward_ad: _current_level
torch.compiler: _is_exporting_flag
torch.distributed: _composable_state
torch.distributed.ProcessGroup: _get_backend _get_sequence_number_for_group
torch.distributed.ProcessGroupGloo: _Options
torch.distributed.ProcessGroupGloo._Options: _devices
torch.distributed._composable_state: _module_state_mapping
torch.distributed._functional_collectives: AsyncCollectiveTensor
torch.distributed.algorithms._checkpoint.checkpoint_wrapper: _checkpoint_wrapped_module
torch.distributed.checkpoint._traverse: set_element
torch.distributed.checkpoint.filesystem: _StorageInfo
torch.distributed.checkpoint.metadata: _MEM_FORMAT_ENCODING
torch.distributed.distributed_c10d: _get_default_store _process_group_name _update_default_pg _world
torch.distributed.fsdp.FSDPModule: _get_fsdp_state
torch.distributed.fsdp.FullyShardedDataParallel: _flat_param _handle
torch.distributed.fsdp.ShardingStrategy: _HYBRID_SHARD_ZERO2
torch.distributed.fsdp._common_utils: _fsdp_flattened
torch.distributed.fsdp._flat_param: _reduce_dtype _training_state
torch.distributed.fsdp._fully_shard._fsdp_api: AllGather
torch.distributed.fsdp._fully_shard._fsdp_collectives: DefaultReduceScatter foreach_all_gather
torch.distributed.fsdp._fully_shard._fsdp_common: TrainingState
torch.distributed.fsdp._fully_shard._fsdp_param: ShardedState
torch.distributed.fsdp._fully_shard._fsdp_param.FSDPParam: _get_grad_inner_tensor _module_info _orig_size
    _sharded_param_data _sharding_spec _unsharded_inner_tensors _unsharded_param
torch.distributed.fsdp._fully_shard._fsdp_param_group: RegisterPostBackwardFunction
torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup: _all_gather_comm _all_gather_result
    _all_reduce_hook _init_mp_dtypes _post_forward_indices _reduce_scatter_comm _register_post_backward_hook
    _sharded_state _to_sharded _to_unsharded _wait_all_gather_streams_on_event
torch.distributed.fsdp._fully_shard._fsdp_state.FSDPState: _comm_ctx _fsdp_param_group _lazy_init
    _pre_backward _root_post_backward_final_callback _state_ctx
torch.distributed.fsdp.wrap.ModuleWrapPolicy: _run_policy
torch.distributed.pipelining.Schedule1F1B: _initialize_stage _step_microbatches
torch.distributed.pipelining.ScheduleInterleaved1F1B: _initialize_stages
torch.distributed.pipelining._backward: stage_backward_input stage_backward_weight
torch.distributed.tensor.DTensor: _local_tensor
torch.nn.Module: _buffers _load_state_dict_pre_hooks _metadata _modules _non_persistent_buffers_set
    _compiled_call_impl _forward_hooks _forward_pre_hooks _parameters
torch.nn.MultiheadAttention: _reset_parameters
torch.nn.Parameter: _is_param
torch.nn.RNNBase: _flat_weight_refs _flat_weights _init_flat_weights
torch.nn.SyncBatchNorm: _check_input_dim
torch.nn.modules.batchnorm: _BatchNorm
torch.nn.modules.conv: _ConvNd
torch.nn.parallel.DistributedDataParallel: _active_ddp_module _comm_hooks _ddp_params_and_buffers_to_ignore
    _lazy_init _module_parameters _sync_buffers
torch.optim.Adam: _step_supports_amp_scaling
torch.optim.Optimizer: _optimizer_state_dict_post_hooks _optimizer_step_post_hooks _optimizer_step_pre_hooks
torch.optim.lr_scheduler.LRScheduler: _opt_called
torch.optim.optimizer: _foreach_supported_types
torch.serialization: _get_layout
torch.utils._pytree: tree_flatten tree_leaves tree_leaves_with_path tree_map tree_map_only tree_map_with_path
    tree_unflatten
torch.utils.data: _DatasetKind
torch.utils.data._utils: signal_handling
torch.utils.data._utils.worker: _worker_loop
torch.utils.data.dataloader._MultiProcessingDataLoaderIter: _index_sampler _rcvd_idx _send_idx
    _try_get_data _workers
torchao.optim.Adam8bit: _new_buffer(p,signed) _subclass_zeros(p,signed,block_size)
torchao.optim.adam: _AdamBase
torchmetrics.Metric: _apply _call_impl _defaults _reductions _register_state_dict_hook _sync_dist
    _update_count _version
"""
NAMES = {owner: names.split() for owner, names in re.findall(r"^(\S+):(.*(?:\n .*)*)", CONTRACT, re.M)}
OPTIONAL = {"_swap_data_ptr_"}  # new in torch 2.13, and used only where it exists
OF_OTHERS = re.compile(
    "_(lightning_dp.*|additions|all|step_|foreach_|fused_.*"  # ours, and prefixes of operators' names
    "|DummyThread|current_frames|getframe|forkserver|popen|preload_modules|send_signal|reconstructor|replace"
    "|attn_implementation|commit_hash|keep_in_fp32_modules(_strict)?"
    "|from_config|init_weights|is_hf_initialized|no_split_modules"  # transformers
    "|iterator_finished)"  # torchdata
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("path", NAMES)
def test_the_names_exist(path):
    owner = pkgutil.resolve_name(path)
    for entry in set(NAMES[path]) - OPTIONAL:
        name, is_method, parameters = entry.rstrip(")").partition("(")
        if is_method:
            found = inspect.signature(getattr(owner, name)).parameters
            assert ",".join(each for each in found if each != "self") == parameters, name
        elif not hasattr(owner, name):  # an attribute of instances, or a submodule
            assert re.search(rf"\b{name}\b", inspect.getsource(inspect.getmodule(owner))), name


def test_every_wrapped_method_is_listed():
    listed = {f"{path.rpartition('.')[2]}.{name.partition('(')[0]}" for path in NAMES for name in NAMES[path]}
    assert ORDER.keys() - listed == set()


def test_every_private_name_in_the_package_is_ours_or_listed():
    defined, used, imported = set(), set(), set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_definition = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_definition else used).add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("lightning_dp"):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    listed = {name.partition("(")[0] for names in NAMES.values() for name in names}
    private = {name for name in used - defined if re.fullmatch(r"_[a-zA-Z]\w*", name)}
    assert {name for name in private - listed if not OF_OTHERS.fullmatch(name)} == set()
    paths = {f"{owner}.{name}" for owner in NAMES for name in NAMES[owner]}
    assert {path for path in imported if "._" in path} - paths == set()
