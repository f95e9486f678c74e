import simlab


class Every(simlab.Policy):
    """Drafts a token more from every other position."""

    length = simlab.param(2, "the shorter draft")

    def limit(self, draft):
        return self.length + draft.start % 2
