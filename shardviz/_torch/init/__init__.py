"""Makes a torch model directly in its shards.

A constructor runs once, on tensors without data (`recording`), which leaves a formula for each
(`formulas`). A formula becomes a function from an element's position to its value (`elementwise`),
so that each device works out its own elements and no others. What is small, or can't be put that
way, is left to CPU torch (`evaluation`).
"""
