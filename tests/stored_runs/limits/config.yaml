env: Hopper-v5
kwargs: null
steps: 160
seed: 0
gamma: 0.996
eval_episodes: 0
eval_every: 1
episode_limit: null
learner:
  class_path: leader
  init_args:
    updates: 20
model:
  init_args:
    hidden:
    - 4
    members: 1
loss: null
planner:
  class_path: gradient
  init_args:
    hidden:
    - 4
    iterations: 5
collector: episodes
explorer: uniform
explore_share: null
round_steps: 80
reward: null
terminated: null
logs: null
log_columns: null
simulator: null
simulator_steps: null
track_regret: true
certificate: null
device: cpu
threads: 1
group: null
wandb: null
