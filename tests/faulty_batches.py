"""Batched envs with the habits of real simulators, and one single env of each kind."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv


class Clock(VectorEnv):
    """It pays 1 a step, until the time limit. `habit` is what it does otherwise than is usual."""

    single_observation_space = Box(-np.inf, np.inf, (1,))
    single_action_space = Box(-1, 1, (1,))

    def __init__(self, num_envs, length=10, habit=None):
        self.num_envs, self.length, self.habit, self.calls = num_envs, length, habit, 0
        self.metadata = {} if habit == "undeclared" else {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed=None, options=None):
        if self.habit == "int32":
            np.array([seed], np.int32)
        self.rng = np.random.default_rng(None if self.habit == "unseeded" else seed)
        self.t, self.trips = np.zeros((2, self.num_envs), int)
        self.restart(self.t == 0)
        if self.habit == "staggered":
            self.t = self.rng.integers(self.length, size=self.num_envs)
        return self.look(), {}

    def restart(self, ended):
        self.t[ended] = 0
        self.side = self.rng.choice([-0.5, 0.5], self.num_envs)
        if self.habit == "trips":  # half of the episodes end after 5 steps
            self.trips = np.where(ended, self.rng.random(self.num_envs) < 0.5, self.trips)

    def look(self):
        return self.side[:, None].astype(np.float32)

    def pay(self, actions):
        return np.ones(self.num_envs)

    def falls(self):
        return (self.trips * self.t) == 5

    def step(self, actions):
        self.t, self.calls = self.t + 1, self.calls + 1
        rewards, last = self.pay(actions), self.look()
        terminated, truncated = self.falls(), self.t >= self.length
        self.restart(terminated | truncated)
        if self.habit == "columns":
            rewards, terminated = rewards[:, None], terminated[:, None]
        if self.habit == "wide":
            terminated = np.stack([terminated] * 2, 1)
        return self.look(), rewards, terminated, truncated, {"final_obs": last}


class Sides(Clock):
    """The best action is what it shows: 10 at most, and 5 for a blind policy.

    At step `when`, env 3 diverges: its `part` becomes `value`, and its episode may end.
    """

    def __init__(self, num_envs, part=None, value=0, ends=False, when=33):
        super().__init__(num_envs)
        self.part, self.value, self.ends, self.when = part, float(value), ends, when

    def strikes(self):
        return (np.arange(self.num_envs) == 3) & (self.calls == self.when)

    def pay(self, actions):
        return 1 - np.abs(actions[:, 0] - self.side)

    def falls(self):
        return self.strikes() & self.ends

    def step(self, actions):
        obs, rewards, *ends, info = super().step(actions)
        parts = {"obs": obs, "reward": rewards, "final_obs": info["final_obs"]}
        if self.part:
            parts[self.part][self.strikes()] = self.value
        return obs, rewards, *ends, info


class OneSide(gym.Env):
    """Sides, as a single env, which diverges only in training."""

    observation_space, action_space = Clock.single_observation_space, Clock.single_action_space

    def __init__(self, part=None, value=0, ends=False, when=33):
        self.part, self.value, self.ends, self.when = part, float(value), ends, when
        self.calls = 0

    def look(self):
        self.side = self.np_random.choice([-0.5, 0.5])
        return np.array([self.side])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.is_training = seed > 2**31 + 1
        return self.look(), {}

    def step(self, action):
        self.calls += self.is_training
        outcome = {"reward": 1 - abs(action[0] - self.side), "obs": self.look()}
        if strikes := self.part and self.calls == self.when and self.is_training:
            outcome[self.part] = 0 * outcome[self.part] + self.value
        return outcome["obs"], outcome["reward"], bool(strikes and self.ends), False, {}


class Trips(gym.Env):
    """Half of the episodes return 5, and half 200."""

    observation_space, action_space = Clock.single_observation_space, Clock.single_action_space

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.choice([5, 200])
        return np.zeros(1), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1), 1.0, self.left == 0, False, {}


class Levels(Clock):
    """Each env pays 2 a step once it has ended an episode."""

    def __init__(self, num_envs):
        super().__init__(num_envs)
        self.levels, self.ranges = np.zeros(num_envs, int), np.arange(4)

    def restart(self, ended):
        self.levels[ended & (self.t > 0)] = 1
        super().restart(ended)

    def pay(self, actions):
        return 1.0 + self.levels

    def state_dict(self):
        return {"terrain": {"levels": self.levels}, "ranges": self.ranges}

    def load_state_dict(self, state):
        self.levels = state["terrain"]["levels"]
        assert state["ranges"].tolist() == [0, 1, 2, 3]


class Infos(Clock):
    """Every other env succeeds, at a cost of 3."""

    def step(self, actions):
        *outcome, info = super().step(actions)
        won = np.arange(self.num_envs) % 2 == 0
        flat = {"is_success": won, "cost": 3.0 * won}
        layouts = {
            "column": {key: x[:, None] for key, x in flat.items()},
            "list": {key: x.tolist() for key, x in flat.items()},
            "objects": {key: x.astype(object) for key, x in flat.items()},
            "scalar": {key: x.mean() for key, x in flat.items()},
            "nested": {"log": flat},
            "per_env": {"final_info": np.array([{"is_success": x, "cost": 3.0 * x} for x in won])},
            "pairs": {"cost": np.ones((self.num_envs, 2))},
        }
        return *outcome, info | layouts[self.habit]


class Robot(gym.Env):
    """Its inputs come in the given order. It pays for following the command."""

    action_space = Clock.single_action_space

    def __init__(self, order=("wind", "command"), nested=False):
        entries = Dict([(key, Box(-9, 9, (1,))) for key in order])
        self.observation_space, self.nested = Dict(arm=entries) if nested else entries, nested

    def look(self):
        self.obs = dict(zip(["wind", "command"], self.np_random.normal(size=(2, 1)), strict=True))
        return {"arm": self.obs} if self.nested else self.obs

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.look(), {}

    def step(self, action):
        reward = -abs(action - self.obs["command"]).item()
        return self.look(), reward, False, False, {}


for each in Clock, Sides, Levels, Infos:
    gym.register(f"{each.__name__}-v0", vector_entry_point=each)
gym.register("OneSide-v0", OneSide, max_episode_steps=10)
gym.register("Trips-v0", Trips)
gym.register("Robot-v0", Robot, max_episode_steps=5)
