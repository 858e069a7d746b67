"""Whatever is listed here has been promised to users. Add to it, and never take away."""

import dataclasses
import inspect

import agents_tk as atk
import agents_tk_client as client
import exporters
from agents_tk import world_models as models
from agents_tk.cli import commands
from agents_tk.settings.distiller import OWN_SETTINGS
from exporters.client.policy import RemotePolicy


def arguments(function):
    return " ".join(name for name in inspect.signature(function).parameters if name != "self")


def test_public_names():
    assert " ".join(atk.__all__) == (
        "DQN IMPALA IQL PPO PQN SAC TD3 Agent AlphaZero CheckpointManager Curriculum Dataset "
        "Distiller Dreamer EnvSpec Game Gate League LinearBandit NeuralBandit Simulators TensorEnv "
        "TrainingSession algorithms callbacks check_agent compare envs estimate evaluate explain "
        "imitate layers load_episodes maths read_dataset schedules search world_models"
    )
    assert " ".join(atk.algorithms.__all__) == (
        "ActorCritic Batch Critics DeterministicPolicy EpsilonGreedySettings LayerMaker Logs Nest "
        "OffPolicy OffPolicySettings OnPolicy OnPolicySettings PolicyGradient "
        "PolicyGradientSettings QPolicy Replay RewardOffset RewardUnit Rollout Sample Seed "
        "SquashedGaussianPolicy TargetWeights Tensor TimeStep Trajectory Transition TwinCritic "
        "TwinCriticSettings Update setting"
    )
    assert " ".join(atk.maths.__all__) == (
        "MASKED_LOGIT Distribution approximate_kl clipped_surrogate derive explained_variance "
        "generalized_advantages "
        "lambda_returns log_ratio merge_axes of_action one_step_errors quantile_huber split_axes "
        "squashed_normal standardize upgoing_advantages v_trace value_error weighted_mean"
    )
    assert " ".join(atk.world_models.__all__) == (
        "RSSM BetaVAE BlockGRUCell ReturnScale TwoHotHead symexp symlog"
    )
    assert " ".join(atk.callbacks.__all__) == (
        "Checkpoint ExportPolicy Phase Phases SelfPlay TargetReturn TimeBudget"
    )
    assert " ".join(atk.layers.__all__) == (
        "AttentionPooling FiLM PointerHead SetEncoder StrategyConditioning TargetAttention"
    )
    assert " ".join(atk.search.__all__) == "SearchResult TreeSearch"
    assert " ".join(atk.schedules.__all__) == "Cyclic Linear OneCycle Sequence WarmUp"
    assert " ".join(exporters.__all__) == (
        "POLICY_SPECS_PBTXT ArraySpec AsyncPolicySaver InputFnAndSpecType InputFnType PolicySaver "
        "PolicySpec add_batch_dim connect_policy convert_policy export_policy find_drift "
        "list_versions load_policy promote read_decisions read_policy_specs "
        "rename_spec_with_nest_paths rollback set_label specs_from_collect_data_spec"
    )
    assert " ".join(atk.envs.__all__) == (
        "Acrobot CartPole ClipReward ConnectFour FrameStack Godot GridWorld MountainCar "
        "MountainCarContinuous Pendulum TicTacToe TimeLimit Versus WithStrategy check_env "
        "from_jax from_pettingzoo make make_atari mix"
    )
    assert " ".join(client.__all__) == "Client Decision EpisodeBuffer Result Trainer"
    assert all(hasattr(module, name) for module in (atk, exporters) for name in module.__all__)


def test_public_arguments():
    expected = {
        atk.Agent.__init__: "env seed env_options arguments",
        atk.Agent.from_preset: "env steps arguments",
        atk.Agent.collect: "env steps num_envs info_keys",
        atk.Agent.train_on_rollout: "rollout",
        atk.DQN.train_on_batch: "sample",
        atk.algorithms.Replay.add: "rollout",
        atk.algorithms.Replay.sample: "",
        atk.algorithms.Replay.size: "",
        atk.algorithms.setting: "default meaning kind change has_fallback rule",
        atk.envs.from_jax: (
            "env params reset step action_space observation_space action_mask max_episode_steps "
            "python_envs"
        ),
        atk.check_agent: "agent_class steps skip verbose arguments",
        atk.PPO.compile: "optimizer run_eagerly jit_compile steps_per_execution others",
        atk.PPO.fit: "env steps epochs num_envs env_options info_keys validation_env "
        "validation_episodes callbacks verbose initial_step aggregation processes workers "
        "ray_address max_lag",
        atk.PPO.set_parameter: "name value",
        atk.PPO.act: "observation state action_mask greedy",
        atk.PPO.export: "base allow_changes wrappers_applied stage metadata",
        atk.Gate: "env episodes metric mode greedy seed env_options info_keys max_episode_steps "
        "method",
        atk.estimate: "policy data method greedy seed",
        atk.read_dataset: "source observation action reward propensity episode terminated "
        "truncated action_mask per_arm arms categorical numeric missing_reward decimal",
        atk.Dataset.split: "share seed",
        atk.Gate.check: "base version allow_changes",
        atk.Gate.promote: "base version allow_changes",
        atk.evaluate: "policy env episodes greedy seed env_options info_keys per_episode "
        "max_episode_steps verbose record",
        atk.compare: "policies env episodes metric mode greedy seed env_options info_keys "
        "max_episode_steps method",
        atk.explain: "policy env steps seed env_options",
        atk.TensorEnv.step_info: "state",
        atk.EnvSpec: "observation action action_mask arm_features",
        atk.EnvSpec.from_spaces: "observation_space action_space masked",
        atk.PPO.compile_report: "",
        atk.PPO.list_parameters: "",
        atk.PPO.timings: "",
        atk.CheckpointManager: "folder keep monitor mode",
        atk.CheckpointManager.load_checkpoint: "agent best",
        atk.CheckpointManager.save_checkpoint: "agent logs",
        atk.AlphaZero.__init__: "env game arguments",
        atk.AlphaZero.export: "base simulations options",
        atk.AlphaZero.with_search: "simulations",
        atk.Dreamer.imagine: "observations actions action_masks",
        atk.imitate: "agent demonstrations epochs batch_size validation_split optimizer callbacks "
        "verbose",
        atk.load_episodes: "path",
        atk.Distiller.__init__: "student teachers specialists settings",
        atk.Curriculum: "variants make_agent make_student distillation copies seed folder",
        atk.Curriculum.fit: "specialist_steps distillation_steps generalization_steps callbacks "
        "verbose",
        atk.Curriculum.evaluate: "options",
        atk.envs.mix: "variants copies",
        models.BetaVAE.__init__: "latent_size beta hidden_units encoder decoder seed kwargs",
        models.BetaVAE.decode: "latents",
        models.BetaVAE.encode: "examples",
        models.BlockGRUCell.__init__: "units blocks seed kwargs",
        models.RSSM.__init__: "units latents latent_classes layer_units blocks seed kwargs",
        models.RSSM.advance: "hidden latent action",
        models.RSSM.call: "embeddings actions hidden noise",
        models.RSSM.divergences: "posterior prior free_nats",
        models.RSSM.posterior: "hidden embedding",
        models.RSSM.prior: "hidden",
        models.RSSM.sample: "probabilities noise",
        models.ReturnScale.__init__: "rate kwargs",
        models.ReturnScale.measure: "returns",
        models.ReturnScale.update: "spread",
        models.TwoHotHead.__init__: "bins limit kwargs",
        models.TwoHotHead.encode: "targets",
        models.TwoHotHead.loss: "logits targets",
        models.TwoHotHead.predict: "logits",
        models.symexp: "values",
        models.symlog: "values",
        atk.Game.player: "state",
        atk.Game.state_of: "observation",
        atk.League: "game make_agent main_agents main_exploiters league_exploiters pool_size "
        "snapshot_steps exponent floor seed folder",
        atk.League.fit: "steps num_envs verbose",
        atk.League.mixture: "",
        atk.League.payoffs: "",
        atk.League.plot: "path",
        atk.League.snapshot: "name",
        atk.callbacks.SelfPlay.__init__: "opponents pool_size snapshot_steps exponent floor rivals",
        atk.envs.Versus: "game opponent greedy",
        atk.envs.WithStrategy: "env strategies statistics weight",
        atk.envs.from_pettingzoo: "env team_reward",
        atk.layers.AttentionPooling.__init__: "units heads kwargs",
        atk.layers.PointerHead.__init__: "units kwargs",
        atk.layers.SetEncoder.__init__: "units heads blocks kwargs",
        atk.layers.StrategyConditioning.__init__: "units kwargs",
        atk.layers.TargetAttention.__init__: "units heads kwargs",
        atk.search.SearchResult: "action visits value",
        atk.search.TreeSearch: "env simulations network exploration discount playout_steps",
        atk.search.TreeSearch.__call__: "state observation seed root_prior",
        atk.search.TreeSearch.compiled: "root_prior",
        atk.Simulators: "address token timeout max_lag",
        atk.envs.Godot: "address timeout allow_remote planar_images",
        client.Client: "spec address settings token timeout policy_format seed",
        client.Client.act: "observation state action_mask greedy first instances",
        client.Client.close: "",
        client.Client.connect: "",
        client.Client.send: "episodes",
        client.Client.stop: "",
        client.EpisodeBuffer.add: "decision reward terminated truncated next_observation "
        "next_action_mask instances",
        client.Result: "status error message dropped_steps",
        client.Trainer: "out flags address device log_level wait_seconds python",
        client.Trainer.close: "",
        client.Trainer.output: "",
        atk.TrainingSession: "agent export_base evaluation_env rebuild run_folder wrappers_applied",
        atk.TrainingSession.events: "cursor",
        atk.TrainingSession.fit: "env steps options",
        atk.TrainingSession.list_parameters: "",
        atk.TrainingSession.snapshot: "",
        atk.TrainingSession.submit: "command expected_revision arguments",
        atk.schedules.Cyclic: "low high period decay",
        atk.schedules.Linear: "start end steps",
        atk.schedules.OneCycle: "peak steps rise start end",
        atk.schedules.Sequence: "schedules milestones",
        atk.schedules.WarmUp: "schedule steps start",
        atk.callbacks.Checkpoint: "folder keep monitor mode every_steps every_seconds",
        atk.callbacks.Phase: "name steps hook",
        atk.callbacks.Phases: "phases",
        atk.callbacks.TargetReturn: "target monitor",
        atk.callbacks.TimeBudget: "seconds",
        atk.callbacks.ExportPolicy: "base every_steps monitor mode baseline keep allow_changes "
        "wrappers_applied stage metadata gate",
        atk.envs.CartPole: "velocities",
        atk.envs.ClipReward: "env minimum maximum",
        atk.envs.FrameStack: "env frames",
        atk.envs.GridWorld: "layout",
        atk.envs.TimeLimit: "env max_episode_steps",
        atk.envs.check_env: "env steps env_options",
        atk.envs.make: "name",
        atk.envs.make_atari: "name frameskip max_episode_steps options",
        exporters.ArraySpec: "shape dtype minimum maximum categorical name categories fill",
        exporters.AsyncPolicySaver: "policy_saver",
        exporters.AsyncPolicySaver.save: "export_dir blocking",
        exporters.AsyncPolicySaver.save_checkpoint: "export_dir blocking",
        exporters.PolicySaver: "policy batch_size use_nest_path_signatures seed train_step "
        "input_fn_and_spec metadata wrappers_applied",
        exporters.PolicySaver.export: "base record allow_changes stage",
        exporters.PolicySaver.register_concrete_function: "name fn assets",
        exporters.PolicySaver.register_function: "name fn input_spec outer_dims",
        exporters.PolicySaver.save: "export_dir options",
        exporters.PolicySaver.save_checkpoint: "export_dir options",
        exporters.PolicySpec: "observation action action_mask state",
        exporters.add_batch_dim: "spec outer_dims",
        exporters.connect_policy: "url timeout retries shares log",
        RemotePolicy.log_reward: "decision reward terminated truncated",
        exporters.find_drift: "path log last reference",
        exporters.list_versions: "base",
        exporters.promote: "base version allow_changes if_live",
        exporters.read_decisions: "path later",
        exporters.rollback: "base label",
        exporters.set_label: "base label version allow_changes",
        exporters.convert_policy: "path out format",
        exporters.export_policy: "policy base allow_changes wrappers_applied stage metadata",
        exporters.load_policy: "path",
        exporters.read_policy_specs: "export_dir",
        exporters.rename_spec_with_nest_paths: "spec",
        exporters.specs_from_collect_data_spec: "loaded_policy_specs",
    }
    assert {function: arguments(function) for function in expected} == expected


def test_public_networks():
    expected = dict.fromkeys(["PPO", "DQN", "IMPALA", "PQN", "AlphaZero"], "encoder network")
    expected |= dict.fromkeys(["SAC", "TD3"], "encoder actor critics") | {"Dreamer": "encoder"}
    expected |= {
        "IQL": "encoder network critics",
        "LinearBandit": "encoder",
        "NeuralBandit": "encoder",
    }
    assert {name: " ".join(getattr(atk, name).network_names) for name in expected} == expected


def test_public_settings_and_flags():
    shared = (
        "discount learning_rate anneal_learning_rate rollout_length hidden_units activation "
        "recurrent recurrent_units frame_stack normalize_observations standardize_pixels "
        "image_layout max_gradient_norm reward_clip anchor_steps "
        "intrinsic_reward intrinsic_coefficient hash_bits"
    )
    on_policy = f"{shared} update_epochs minibatches sequence_length"
    critic = f"{on_policy} entropy_coefficient value_coefficient normalize_rewards initial_log_std"
    critic += " correlated_steps critic_warmup_steps"
    replay = (
        f"{shared} normalize_rewards batch_size replay_capacity warmup_steps updates_per_step "
        "n_step prioritized priority_exponent importance_exponent hindsight "
        "target_update_period target_update_rate "
        "sequence_length burn_in pixel_storage"
    )
    twins = f"{replay} correlated_steps noise_correlation"
    epsilon = "epsilon initial_epsilon final_epsilon epsilon_decay_steps"
    expected = {
        atk.PPO: f"{critic} gae_lambda clip_range value_clip_range dual_clip target_kl "
        "autoregressive privileged reward_parts",
        atk.AlphaZero: f"{on_policy} value_coefficient simulations exploration root_noise "
        "random_moves value_lambda",
        atk.IMPALA: f"{critic} v_trace_lambda ratio_clip upgo_coefficient",
        atk.PQN: f"{on_policy} {epsilon} normalize_rewards q_lambda",
        atk.DQN: f"{replay} {epsilon} layer_normalization double dueling quantiles "
        "conservative_coefficient",
        atk.IQL: f"{replay.replace(' hindsight', '')} expectile advantage_weight",
        atk.LinearBandit: "rollout_length image_layout reward_clip epsilon alpha ridge method",
        atk.NeuralBandit: "learning_rate anneal_learning_rate rollout_length hidden_units "
        "activation normalize_observations standardize_pixels image_layout max_gradient_norm "
        "reward_clip batch_size "
        "replay_capacity warmup_steps updates_per_step prioritized priority_exponent "
        "importance_exponent pixel_storage epsilon alpha ridge",
        atk.SAC: f"{twins} temperature learn_temperature target_entropy",
        atk.TD3: f"{twins} policy_delay exploration_noise target_noise target_noise_clip",
        atk.Dreamer: " ".join(
            x
            for x in replay.split()
            if x not in ["recurrent", "n_step", "burn_in", "hindsight", "standardize_pixels"]
        )
        + " entropy_coefficient recurrent_blocks latents latent_classes free_nats "
        "representation_coefficient reconstruction_coefficient imagined_rollouts imagined_steps "
        "return_lambda",
    }
    assert " ".join(OWN_SETTINGS) == (
        "temperature hard_share value_coefficient learning_rate max_gradient_norm rollout_length "
        "update_epochs minibatches sequence_length"
    )
    for agent, names in expected.items():
        assert " ".join(field.name for field in dataclasses.fields(agent.Settings)) == names
    settings = " ".join(expected.values()).split()
    flags = {
        name: " ".join(p.opts[0] for p in command.params if p.name not in settings)
        for name, command in commands.commands.items()
    }
    playing = "--env --env-option --seed --agent --device --debug"
    gating = "--gate --episodes --metric --mode --env-option --info-key --config --greedy "
    columns = "--observation --action --reward --propensity --episode --terminated --truncated "
    columns += "--action-mask --per-arm --arms --categorical --numeric --missing-reward --decimal"
    gating += "--max-episode-steps --seed --allow-changes --device --debug"
    assert flags == {
        "train": "env --config --resume --agent --out --preset --env-option --info-key "
        f"{columns} --steps --seed --num-envs --processes "
        "--workers --max-lag --epochs --validation-episodes "
        "--validation-split --monitor --monitor-mode --export --target-return --time-budget "
        "--checkpoint-seconds --keep-checkpoints --wrappers-applied --ray-address --seeds "
        "--allow-changes "
        "--device --log-level --managed --quiet --debug",
        "check": "env --env-option --steps --json --device --debug",
        "sweep": "--config --trials --jobs --prune --out --resume --device --quiet --debug env "
        f"--agent --preset --env-option --info-key {columns} --steps --seed --num-envs "
        "--processes --workers --max-lag --epochs --validation-episodes "
        "--validation-split --monitor --monitor-mode --export "
        "--target-return --time-budget --checkpoint-seconds --keep-checkpoints --wrappers-applied",
        "control": "run command words --episodes --expected-revision --timeout --json --debug",
        "mcp": "run --enable --disable --debug",
        "plot": "runs --metric --out --debug",
        "evaluate": "policy --episodes --info-key --greedy --max-episode-steps --per-episode "
        f"--video --record --json {playing}",
        "compare": "named --episodes --metric --mode --info-key --greedy --max-episode-steps "
        f"--json --config {playing}",
        "estimate": f"policy data --greedy --json --config {columns} --seed --agent --device "
        "--debug",
        "explain": f"policy --out --steps {playing}",
        "report": f"runs --baseline --episodes --out --info-key {playing}",
        "export": "path --format --out --allow-changes --wrappers-applied --stage --metadata "
        "--agent --device --debug",
        "versions": "base --json --debug",
        "promote": f"base version {gating}",
        "label": f"base name version --remove {gating}",
        "rollback": "base --label --debug",
        "drift": "base log --last --reference --json --debug",
        "inspect": "path --debug",
        "serve": "base --name --rest-port --grpc-port --host --label --all-versions --embedded "
        "--device --debug",
    }
    assert "method" in [parameter.name for parameter in commands.commands["estimate"].params]
    assert "simulations" in [parameter.name for parameter in commands.commands["export"].params]
    assert {parameter.name for parameter in commands.commands["train"].params} >= set(settings)
