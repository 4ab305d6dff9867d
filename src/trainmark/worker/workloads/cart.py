"""REINFORCE on CartPole. The batch is the number of environment steps in an update."""

from __future__ import annotations

import gymnasium
import numpy as np
import torch
from torch import nn

from ..workload import Adam, Part, Trainer, Workload
from . import policy


class CartPole(Workload):
    is_rollout = True

    def build(self) -> None:
        self.policy = Part(nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2)), Adam(lr=1e-2))
        self.environment = gymnasium.make("CartPole-v1", disable_env_checker=True)
        self.state = self.environment.reset(seed=self.seed)[0]
        self.returns = policy.Returns(1, self.details)

    def step(self, batch: None, trainer: Trainer) -> int:
        states, actions = np.empty((self.batch, 4), np.float32), np.empty(self.batch, np.int64)
        returns, ended = np.empty(self.batch, np.float32), np.empty(self.batch, bool)
        with torch.no_grad():
            for t in range(self.batch):
                states[t] = self.state
                actions[t] = action = int(
                    policy.sample(self.policy(torch.from_numpy(states[t]).to(self.device)))
                )
                self.state, returns[t], fell, expired, _ = self.environment.step(action)
                ended[t] = fell or expired
                self.returns.add(returns[t], ended[t : t + 1])
                if ended[t]:
                    self.state = self.environment.reset()[0]
        for t in reversed(range(self.batch - 1)):
            returns[t] += 0 if ended[t] else policy.DISCOUNT * returns[t + 1]
        gain = (returns - returns.mean()) / (returns.std() + 1e-6)
        seen, taken, gained = (torch.from_numpy(one).to(self.device) for one in (states, actions, gain))
        trainer.update(self.policy, -(policy.log_chance(self.policy(seen), taken) * gained).mean())
        return self.batch
