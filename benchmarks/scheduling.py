"""The ceiling of a recording: whether boosted trees beat every constant live. It trains no language model.

    python -m benchmarks.scheduling --data recorded --objective ratios

Beside the trees that a strategist keeps runs one regressor with scikit-learn's defaults, fitted to the whole reward.
`slow constant` waits as long as a language model takes to answer, to show whether such a pause earns anything.
"""

import argparse
import time

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from staticfire.config.console import table
from staticfire.features.linux_scheduler.episodes import require_measurable
from staticfire.features.linux_scheduler.evaluation import Answering, always, live
from staticfire.features.linux_scheduler.prompts import ACTIONS
from staticfire.features.linux_scheduler.reward import REWARDS, Outcomes, Reward, RewardFlags
from staticfire.features.linux_scheduler.simulators import fitted_trees, greedy
from staticfire.features.linux_scheduler.transition_folder import TransitionFolder
from staticfire.features.linux_scheduler.transitions import Numbers, Transitions


def plain_regressor(reward: Reward, train: Transitions) -> Answering:
    rewards_N = reward.total(train.states_NF, train.actions_N, Outcomes.of(train))
    model = HistGradientBoostingRegressor(random_state=0)
    model.fit(np.column_stack([train.states_NF, train.actions_N]), rewards_N)

    def actions(states_NF: Numbers) -> Numbers:
        asked = np.column_stack([states_NF.repeat(len(ACTIONS), 0), np.tile(ACTIONS, len(states_NF))])
        return ACTIONS[model.predict(asked).reshape(len(states_NF), -1).argmax(1)]

    return actions


def slow_constant(states_NF: Numbers) -> Numbers:
    time.sleep(0.2)
    return always(0)(states_NF)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", required=True, help="A folder that record_transitions wrote.")
    parser.add_argument("--objective", choices=REWARDS, default="ratios")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0, help="Decides the trial's workloads.")
    arguments = parser.parse_args()
    require_measurable()
    data = TransitionFolder.find(arguments.data).read()
    reward = RewardFlags().reward(data.train, arguments.objective)
    policies = {
        "trees": greedy(reward, fitted_trees(reward, data.train)),
        "plain regressor": plain_regressor(reward, data.train),
        "constant": always(0),
        "slow constant": slow_constant,
    } | {f"constant {action:+g}": always(action) for action in (-1, -0.3, 0.3)}
    trial = live(policies, reward, arguments.seconds, arguments.seed, data.window_ms)
    rows = []
    for name, each in trial["policies"].items():
        lead = "{:.2f} ({:.2f} to {:.2f})".format(each["over_constant"], *each["over_constant_interval"])
        rows.append([name, f"{each['reward']:.2f}", lead, f"{each['wait_us']:,.0f}"])
    print("\n".join(table([f"{trial['samples']} rounds", "Reward", "Over the constant 0", "Next wt_us"], rows)))


if __name__ == "__main__":
    main()
