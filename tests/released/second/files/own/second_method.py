from limpet.lab import Method


class Shrink(Method):
    summary = "Pulls the weights towards zero"

    def added_loss(self, lesson, inputs, labels, outputs):
        return self.strength * 1e-3 * sum(p.square().sum() for p in self.model.parameters())
