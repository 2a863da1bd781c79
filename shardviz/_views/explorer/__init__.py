"""The explorer: one state, the plan that it comes to, and the widget that draws both."""
