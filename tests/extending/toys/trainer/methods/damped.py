"""The trainer half of the toy method."""

import torch
import torch.distributed as dist

from nodewise.trainer.methods.supervised import Supervised


class DampedSteps(Supervised):
    def loss(self, packs, targets):
        power = self.trainer.config.damped.power

        def loss(number, head, hidden):
            log_probs = head.log_probs(hidden, packs[number].targets)
            weights = (power * log_probs.detach()).exp() / targets
            self._weight += weights.sum() * self.trainer.model.is_reporting_rank
            return -(weights * log_probs).sum()

        return loss

    def step(self, step):
        self._weight = torch.zeros((), device=self.trainer.model.device)
        metrics = super().step(step)
        dist.all_reduce(self._weight)
        return metrics | {"damped/weight": self._weight.item()}
