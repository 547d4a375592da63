#!/usr/bin/env bash
# The sweeps behind docs/results.md. Each trains in runs/NAME, and writes its table and figure to
# docs/results/NAME.md and .png. Type the command again to resume it.
#
#     pip install ".[plots,robotics,minari]"
#     benchmarks/returns.sh NAME
set -euo pipefail
name=${1:-}
root=$(cd "$(dirname "$0")/.." && pwd)
five=(HalfCheetah-v4 Hopper-v4 Walker2d-v4 Ant-v4 Humanoid-v4)
names=$(sed -n 's/^\([a-z0-9_]*\)) .*/\1/p' "$0" | xargs)
if [[ " $names " != *" $name "* ]]; then
    echo "error: name one of: $names" >&2
    exit 1
fi
mkdir -p "runs/$name" "$root/docs/results"
cd "runs/$name"

# One thread for each run, on the CPU: results then do not depend on the number of cores.
sweep() { rl-sweep "$1" --cpus 1 --gpus 0 "${@:2}"; }

case $name in
defaults) # SPO and PPO as they come
    sweep spo --env_id "${five[@]}" --seed 1-3 -- --total_time_steps 1e6
    sweep ppo --env_id "${five[@]}" --seed 1-3 -- --total_time_steps 1e6
    rl-report runs
    ;;
spo_10m) # SPO as it comes, for as long as in its paper
    sweep spo --env_id Humanoid-v4 Ant-v4 --seed 1-3
    rl-report runs
    ;;
cleanrl_shape) # PPO with one env, and minibatches of 64
    sweep ppo --env_id "${five[@]:0:3}" --seed 1-3 \
        -- --total_time_steps 1e6 --num_envs 1 --num_steps 2048 --num_mini_batches 32
    rl-report runs
    ;;
spo_tuned) # SPO with --tuned
    sweep spo --env_id "${five[@]}" --seed 1-3 -- --total_time_steps 1e6 --tuned
    rl-report runs
    ;;
ppo_tuned) # PPO with --tuned
    sweep ppo --env_id "${five[@]}" --seed 1-3 -- --total_time_steps 1e6 --tuned
    rl-report runs
    ;;
humanoid_10m) # wider networks, for longer
    sweep spo --env_id Humanoid-v4 --seed 1-2 \
        -- --objective ratio --init_log_std -1.5 --num_envs 32 --num_mini_batches 8 --update_epochs 5 \
        --learning_rate 5e-4 --gae_lambda 0.9 --max_grad_norm 1 --clip_value_loss False \
        --hidden_sizes 256 128 --critic_sizes 256 128 --activation elu
    rl-report runs
    ;;
humanoid) # the headline
    sweep spo --env_id Humanoid-v4 --seed 1-3 \
        -- --total_time_steps 3e6 --objective ratio --init_log_std -1.5
    rl-report runs
    ;;
deep_actor) # the SPO paper's actors, of three layers and of seven
    walker=(--env_id Walker2d-v4 --seed 1-3 -- --total_time_steps 1e6)
    deep=(--hidden_sizes 256 256 128 128 64 64)
    sweep spo "${walker[@]}" --objective ratio
    sweep spo "${walker[@]}" --objective ratio "${deep[@]}"
    sweep ppo "${walker[@]}"
    sweep ppo "${walker[@]}" "${deep[@]}"
    sizes=hidden_sizes=256_256_128_128_64_64
    labels=(--rename "SPO, objective=ratio" "SPO, 3 layers" --rename PPO "PPO, 3 layers")
    labels+=(--rename "SPO, objective=ratio, $sizes" "SPO, 7 layers" --rename "PPO, $sizes" "PPO, 7 layers")
    rl-report runs "${labels[@]}" --tag others/ratio_deviation
    cp report/curves.png "$root/docs/results/deep_actor_ratio.png"
    rl-report runs "${labels[@]}"
    ;;
sac_100k) # SAC as it comes
    sweep sac --env_id Hopper-v4 Walker2d-v4 --seed 1-3 -- --total_time_steps 1e5
    rl-report runs
    ;;
td3_100k) # TD3 as it comes
    sweep td3 --env_id Hopper-v4 Walker2d-v4 --seed 1-3 -- --total_time_steps 1e5
    rl-report runs
    ;;
sac_tuned) # SAC with --tuned
    sweep sac --env_id "${five[@]}" --seed 1-3 -- --total_time_steps 1e5 --tuned
    rl-report runs --tag eval/episodic_return
    ;;
td3_tuned) # TD3 with --tuned
    sweep td3 --env_id "${five[@]}" --seed 1-3 -- --total_time_steps 1e5 --tuned
    rl-report runs --tag eval/episodic_return
    ;;
sac_humanoid) # tuned SAC on Humanoid
    sweep sac --env_id Humanoid-v4 --seed 1-3 -- --total_time_steps 3e5 --tuned
    rl-report runs --tag eval/episodic_return
    ;;
sac_humanoid_1m) # one seed with a value network and falling rates, at the published length
    sweep sac --env_id Humanoid-v4 \
        -- --total_time_steps 1e6 --tuned --value_network --delay_value --lr_schedule 1 1 0.1
    rl-report runs --tag eval/episodic_return
    ;;
off_policy_1m) # both, at the length of the published runs
    for script in sac td3; do
        sweep $script --env_id "${five[@]}" --seed 1-3 -- --total_time_steps 1e6
    done
    rl-report runs
    ;;
fetch_reach) # with and without hindsight
    for script in sac td3; do
        sweep $script --env_id gymnasium_robotics:FetchReach-v4 --seed 1-3 --grid her=none,future \
            -- --total_time_steps 2e4 --eval_every 1000
    done
    rl-report runs --tag eval/success_rate
    ;;
fetch_pick) # hindsight with and without demonstrations
    export MINARI_DATASETS_PATH=$PWD/datasets
    [[ -d datasets/fetch/scripted-v0 ]] || python "$root/examples/fetch_demos.py" fetch/scripted-v0
    for demos in "" fetch/scripted-v0; do
        sweep td3 --env_id gymnasium_robotics:FetchPickAndPlace-v4 \
            -- --her future --demos "$demos" --total_time_steps 15e4 --eval_episodes 50
    done
    rl-report runs --tag eval/success_rate --rename TD3 "TD3, hindsight alone" \
        --rename "TD3, demos=fetch_scripted-v0" "TD3, hindsight and demonstrations"
    ;;
esac
cp report/returns.md "$root/docs/results/$name.md"
cp report/curves.png "$root/docs/results/$name.png"
