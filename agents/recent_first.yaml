# mbrl-il train --config agents/recent_first.yaml
env: Pendulum-v1
steps: 600
learner:
  class_path: agents.recent_first.RecentFirst
  init_args:
    share: 0.25
