"""The names through which other code reaches into a script. All others can change freely.

tests/project/test_interface.py fails where code uses a name that is not here, or where a name is
here and nothing uses it.
"""

# Tools also open the copies of earlier releases in run folders, and users' edited copies. So these
# must keep their meaning, or a tool must first ask whether a script has them.
TOOLS = """
    ALGORITHM Agent Args Definition Env FORMAT Policy Run RunError SCRIPT act_in_numpy act_in_torch
    digest make_env map_arrays parse_args restore run_folder to_env_action to_numpy train
""".split()

# Besides those of the tools.
BENCHMARKS = """
    HindsightBuffer Learner Normalisers ReplayBuffer interpolate plan_trials play play_episodes
    set_up_torch update
""".split()

# Besides both.
TESTS = """
    AdaptiveRate Batch Collector DemonstratedGoals Goals IS_EDITED LONGEST_EPISODE LivePolicy
    Moments NStepBuffer SECRET Trial ValueScale VariationShaper Workers ars_step build_parser
    choose_buffer clip_gradient compute_loss count_cores count_memory critic_loss describe gae
    gaussian_entropy gaussian_kl gaussian_log_prob load_demos load_initial_weights main measure
    mesh_dimension mlp open_envs ppo_objective q_values quick_policy save_envs say shape_return
    share_cores smooth soft_value speed_up_products spo_objective stop_signals summarise take_folder
    tanh_gaussian_log_prob temperature_loss value_loss variation_dimension write
""".split()
