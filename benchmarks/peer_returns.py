"""Stable-Baselines3's SAC or TD3 at our default settings, and evaluated by our rule.

    pip install ".[peers]"
    python benchmarks/peer_returns.py sac --env_id HalfCheetah-v4 --total_time_steps 1e5 --seed 1

Published returns come from settings of their own. Here only the code differs from ours, and that
this SAC has no value network.
"""

import argparse

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.noise import NormalActionNoise

from contestants import OFF_POLICY, load_script


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("method", choices=OFF_POLICY)
    parser.add_argument("--env_id", default="HalfCheetah-v4")
    parser.add_argument("--total_time_steps", type=float, default=1e5)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    script = load_script(args.method)
    ours = script.Args(env_id=args.env_id)
    env = script.make_env(ours)

    shared = "learning_rate buffer_size learning_starts batch_size tau gamma".split()
    settings = {name: getattr(ours, name) for name in shared}
    sizes = {"pi": list(ours.hidden_sizes), "qf": list(ours.critic_sizes)}
    settings |= {"policy_kwargs": {"net_arch": sizes}, "seed": args.seed, "device": "cpu"}
    if args.method == "sac":
        settings["ent_coef"] = f"auto_{ours.alpha}"
    else:
        zeros = np.zeros(env.action_space.shape)
        settings["action_noise"] = NormalActionNoise(zeros, zeros + ours.exploration_noise[0])
        settings |= {"policy_delay": ours.policy_delay, "target_policy_noise": ours.target_noise}
        settings["target_noise_clip"] = ours.target_noise_clip

    torch.set_num_threads(1)
    model = getattr(stable_baselines3, args.method.upper())("MlpPolicy", env, **settings)
    model.learn(int(args.total_time_steps))

    def act(obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return model.policy.scale_action(model.predict(obs, deterministic=True)[0])

    episodes = script.play_episodes(script.Env(ours), act, range(ours.eval_episodes))
    scores = [episode.score for episode in episodes]
    print(f"Evaluation return {np.mean(scores):,.1f} after {model.num_timesteps:,} steps.")


if __name__ == "__main__":
    main()
