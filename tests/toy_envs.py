"""Tiny envs whose right answers are known. Scripts load them as toy_envs:Name-v0."""

import ctypes
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LOW, HIGH = np.float32([-0.4, 2.0]), np.float32([0.1, 6.0])
EVENTS = []  # ("reset", seed) and ("step", action), from Counter envs in this process


class Counter(gym.Env):
    """Observes [step in the episode, a random number, a constant], always in the same array."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Box(LOW, HIGH)

    def __init__(self, length=5, reward=3.0, spoil=None, spoil_at=0, repeatable=True, bound=None):
        self.length, self.reward, self.repeatable = length, reward, repeatable
        self.spoil, self.spoil_at, self.total = spoil, spoil_at, 0
        self.array = np.zeros(3, np.float32)
        if bound:
            self.action_space = spaces.Box(-float(bound), float(bound), (2,))

    def observe(self):
        rng = self.np_random if self.repeatable else np.random.default_rng()
        self.array[:] = self.t, rng.normal(), 7
        return self.array

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        EVENTS.append(("reset", seed))
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        EVENTS.append(("step", action.copy()))
        action[:] = 99  # an env may do this too
        self.t, self.total = self.t + 1, self.total + 1
        obs, reward = self.observe(), self.reward
        if self.total == self.spoil_at and self.spoil == "observation":
            obs[1] = np.nan
        if self.total == self.spoil_at and self.spoil == "reward":
            reward = np.inf
        return obs, reward, False, self.t == self.length, {"is_success": self.t == 5}

    def close(self):
        if EVENTS[:1] == [("reset", 2**31)]:  # the trial before a run is no part of the run
            EVENTS.clear()


class Lessons(Counter):
    """A curriculum: each episode pays more than the one before."""

    def reset(self, seed=None, options=None):
        self.reward += 3
        return super().reset(seed)


class SavedLessons(Lessons):
    def state_dict(self):
        return {"reward": np.float64(self.reward), 7: (np.arange(2, dtype=np.uint32), [None, "a"])}

    def load_state_dict(self, state):
        assert type(state[7]) is tuple and state[7][0].dtype == np.uint32
        self.reward = state["reward"]


class Nested(Counter):
    """Its dict has another order than its space."""

    observation_space = spaces.Dict(
        [("z", spaces.Discrete(2)), ("a", spaces.Tuple([spaces.Box(0, 9, (1, 2))]))]
    )

    def observe(self):
        self.array = {"a": (np.float32([[4, 5]]),), "z": 1}
        return self.array


class Fork(gym.Env):
    """Starts in A or B. A pays 0 and leads to B, where time is up. B pays 1 and terminates.

    So V(B) = 1 and V(A) = gamma. Bootstrapping from the next episode gives gamma / (2 - gamma).
    """

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Box(LOW, HIGH)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.in_b = bool(self.np_random.integers(2))
        return np.float32([not self.in_b, self.in_b]), {}

    def step(self, action):
        return np.float32([0, 1]), float(self.in_b), self.in_b, True, {}


class Aim(gym.Env):
    """One step. The best action, worth 0, depends on the side and is off the bounds' centre."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, actions="box"):
        self.actions = actions
        box, choice = spaces.Box(-2, 1, (1,)), spaces.Discrete(3, start=-1)
        self.action_space = {
            "box": spaces.Box(np.float32([-2, -0.5]), np.float32([1, 3])),
            "discrete": choice,
            "multi": spaces.MultiDiscrete([3, 4], start=[-1, 5]),
            "tuple": spaces.Tuple([choice, box]),
            "dict": spaces.Dict(force=box, gear=choice),
            "binary": spaces.MultiBinary(2),
            "counts": spaces.Box(0, 5, (2,), np.int64),
            "stuck": spaces.Box(np.float32([-1, 0]), np.float32([1, 0])),
            "two_boxes": spaces.Tuple([box, box]),
        }[actions]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        return np.float32([self.side]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        side = self.side
        if self.actions == "box":
            miss = abs(action[0] - side / 2) + abs(action[1] - 1)
        elif self.actions == "discrete":
            miss = action != side
        elif self.actions == "binary":
            miss = int(action[0] != (side > 0)) + int(action[1] != (side < 0))
        elif self.actions == "multi":
            miss = int(action[0] != side) + int(action[1] != 7 - side)
        else:
            gear, force = action if self.actions == "tuple" else (action["gear"], action["force"])
            miss = (gear != side) + abs(force[0] - side / 2)
        return np.float32([side]), -float(miss), True, False, {}


class Drift(gym.Env):
    """A point that actions push around. Each action changes the return, and it can be filmed."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(np.float32([-2, -0.5]), np.float32([1, 3]))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(1, 2, 3)
        return self.place, {}

    def step(self, action):
        self.place = self.place + 0.3 * np.append(action, 1)
        return self.place, -np.abs(self.place).sum(), False, False, {}

    def render(self):
        return np.full((16, 16, 3), 20 * self.place % 256, np.uint8)


class Quirky(Drift):
    """Drift with one of the habits that users' envs have."""

    threads = ThreadPoolExecutor(1)  # as JAX has: a child that is forked after its first use hangs

    def __init__(self, quirk=None):
        self.quirk, self.np_random = (
            quirk,
            np.random.default_rng(42 if quirk == "seeded_once" else None),
        )
        if quirk == "no_seed":
            self.reset = lambda: (np.zeros(3), {})

    def reset(self, seed=None, options=None):
        super().reset(None if self.quirk in ("ignores_seed", "seeded_once") else seed)
        self.steps = self.score = 0
        self.wins = seed % 2 == 0
        if self.quirk == "late_bounds":
            self.action_space = spaces.Box(-4, 4, (2,))
        self.place[0] += {"numpy": np.random.rand, "python": random.random}.get(self.quirk, int)()
        return self.place if self.quirk == "bare_reset" else (self.place, {})

    def step(self, action):
        if self.quirk == "threads":
            self.threads.submit(int).result()
        obs, reward, *_ = super().step(action)
        self.steps, self.score = self.steps + 1, self.score + reward
        info = {"score": np.array([self.score]), "is_near": reward > -5, "typo": "text"}
        return {
            "four_values": (obs, reward, False, info),
            "no_info": (obs, reward, False, False, None),
            "info_at_the_end": (obs, reward, False, False, info if self.steps == 7 else None),
            "long_obs": (np.append(obs, 0), reward, False, False, info),
            "short_obs": (obs[:1], reward, False, False, info),
            "two_rewards": (obs, np.array([reward, 0]), False, False, info),
            "array_reward": (obs, np.array([reward]), False, False, info),
            "tells_if_it_wins": (
                obs,
                reward,
                False,
                False,
                {"is_success": True} if self.wins else {},
            ),
            "lists": [obs.tolist(), reward, 0, np.False_, info],
        }.get(self.quirk, (obs, reward, False, False, info))


def hang():
    open("hanging", "w").close()
    time.sleep(300)


class Faulty(Drift):
    """It misbehaves as TOY_FAULT says: most faults strike once it has made 59 steps."""

    def __init__(self):
        self.fault, self.total, self.child = os.environ.get("TOY_FAULT"), 0, None
        if self.fault == "raise_in_constructor":
            raise KeyError("mass")
        if self.fault == "subprocess":
            self.child = subprocess.Popen(["sleep", "300"])
        if self.fault == "fork_and_crash":
            self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300])
            self.child.start()
        if self.child:
            open(f"child_{self.child.pid}", "w").close()

    def reset(self, seed=None, options=None):
        self.in_evaluation = seed < 2**31 and self.fault and "evaluation" in self.fault
        if self.fault == "raise_in_reset" and self.total > 50:
            raise TimeoutError
        return super().reset(seed)

    def step(self, action):
        self.total += 1
        if self.fault == "slow":
            time.sleep(0.001)
        if self.fault == "print":
            print(self.total, flush=True)
        if self.fault and (self.in_evaluation or self.total == 59):
            strikes = self.fault.removesuffix(
                "_in_evaluation" if self.in_evaluation else "_in_step"
            )
            if strikes == "hang":
                hang()
            if strikes == "raise":
                raise TimeoutError
            if strikes == "dead_pipe":
                reader, writer = os.pipe()
                os.close(reader)
                for stream in 1, 2:
                    os.dup2(writer, stream)
                print("into the void", flush=True)
            if strikes == "exit":
                sys.exit(0)
            if strikes in ("crash", "fork_and_crash"):
                os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

    def close(self):
        if self.child:
            self.child.terminate()
            self.child.wait() if self.fault == "subprocess" else self.child.join()


class Mirror(gym.Env):
    """The best action, worth 0, is side * x, for a side that holds all episode: not linear.

    Where the sides are equally frequent, the best linear policy says 0, for a return of -10.
    """

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.float32([self.np_random.choice([-1, 1]), 1])
        return self.obs, {}

    def step(self, action):
        side, x = self.obs
        self.obs = np.float32([side, -x])
        return self.obs, -float((action[0] - side * x) ** 2), False, False, {}


class Bits(gym.Env):
    """Flip bits until they spell the goal. A step costs 1 until then.

    Each action flips the bit with the largest number. `quirk` breaks one habit of goal envs.
    """

    def __init__(self, bits=4, length=6, quirk=None):
        self.bits, self.length, self.quirk = bits, length, quirk
        goal = spaces.MultiBinary(bits)
        parts = [("desired_goal", goal), ("observation", spaces.Box(0, 99, (1,)))]
        self.observation_space = spaces.Dict([*parts, ("achieved_goal", goal)])
        self.action_space = spaces.Box(-3, 1, (bits,))

    def observe(self):
        goals = {"achieved_goal": self.state.copy(), "desired_goal": self.goal}
        return goals | {"observation": np.float32([self.t])}

    def reset(self, seed=None, options=None):
        super().reset(seed=None if self.quirk == "unrepeatable" else seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.state[np.argmax(action)] ^= 1
        self.t += 1
        question = self.state, self.goal, {"cost": 0}
        reward, reached = self.compute_reward(*question), self.compute_terminated(*question)
        reward += self.quirk == "bonus" or (self.quirk == "late_bonus" and self.t == self.length)
        reward -= np.square(action + 1).sum() if self.quirk == "effort" else 0
        falls = self.quirk == "falls" and self.t == 3
        return (
            self.observe(),
            reward,
            reached or falls,
            self.t == self.length,
            {"is_success": reached},
        )

    def compute_reward(self, achieved, desired, info):
        cost = info["cost"] if self.quirk == "info" else 0
        return -1.0 * (achieved ^ desired).any(None if self.quirk == "single" else -1) - cost

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(None if self.quirk == "single" else -1)


class Dot(gym.Env):
    """Move a dot to within 0.15 of a goal, and keep it there. It has no compute_terminated."""

    action_space = spaces.Box(-1, 1, (2,))
    observation_space = spaces.Dict(achieved_goal=action_space, desired_goal=action_space)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.5, 0.5, (2, 2))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def __init__(self, ends=False):
        self.ends = ends

    def step(self, action):
        self.place = (self.place + 0.2 * action).clip(-1, 1)
        obs = {"achieved_goal": self.place, "desired_goal": self.goal}
        reward = self.compute_reward(self.place, self.goal, {})
        return obs, reward, self.ends and reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.15)


class Wage(Counter):
    """Pops its reward from a dict, and prints as a simulator in C does."""

    def __init__(self, config=None, loud=False):
        super().__init__(reward=(config or {}).pop("wage", 1))
        if loud:
            print("from Python")
            ctypes.CDLL(None).printf(b"from C\n")


class Tolls(Drift):
    """Speed pays, and costs. The last of five steps costs as much as all the others."""

    action_space = spaces.Box(0, 1, (1,))

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros(3), {}

    def step(self, action):
        self.t, speed = self.t + 1, float(action[0])
        cost = speed**2 * (4 if self.t == 5 else 1)
        return np.array([self.t, self.t == 4, 0]), speed, self.t == 5, False, {"cost": cost}


class Cue(gym.Env):
    """It shows a side at the start, and pays 1 for that side at its fourth step."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.side = 0, self.np_random.integers(2)
        return np.array([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.t += 1
        reward = float(self.t == 4 and action == self.side)
        return np.array([0, self.t / 4]), reward, self.t == 4, False, {}


def goals_in_centimetres():
    def scale(obs):
        return {key: 100 * x for key, x in obs.items()}

    return gym.wrappers.TransformObservation(
        gym.make("Dot-v0", disable_env_checker=True), scale, Dot.observation_space
    )


def pausing_hopper():
    """With TOY_PAUSE set it is slow, so that a test can stop its run half-way."""

    def pause(reward):
        if "TOY_PAUSE" in os.environ:
            time.sleep(float(os.environ["TOY_PAUSE"]))
        return reward

    return gym.wrappers.TransformReward(gym.make("Hopper-v5", max_episode_steps=23), pause)


for each in Counter, Lessons, SavedLessons, Nested, Fork, Aim, Bits, Wage, Tolls:
    gym.register(f"{each.__name__}-v0", each)
gym.register("Mirror-v0", Mirror, max_episode_steps=10)
gym.register("Drift-v0", Drift, max_episode_steps=7)
gym.register("Faulty-v0", Faulty, max_episode_steps=7)
gym.register("Quirky-v0", Quirky, max_episode_steps=7)
gym.register("Dot-v0", Dot, max_episode_steps=10)
gym.register("Centimetres-v0", goals_in_centimetres)
gym.register("PausingHopper-v0", pausing_hopper)
gym.register("toys/Counter-v0", Counter)
gym.register("Cue-v0", Cue)
