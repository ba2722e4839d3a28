"""What a saved file holds for each kind: a tag that never changes, and its fields' public names.

A row gives the tag, the class that has it today, and the fields. `name=attribute` is a field that
the class calls something else, and `*tag` stands for the fields of an earlier row. A row with `-`
for its class only lends its fields. So moving or renaming a class or an attribute changes this
table, and no file. A field that a file lacks takes the class's default; any other change to a tag
or a field needs an entry in `migrations`. `user_attributes` holds those that a row does not name.
"""

import re
from typing import NamedTuple

_TABLE = """
labels ulterior.model.labels.Labels count names
pairs ulterior.model.pairs.Pairs offsets actions state_labels action_labels
mdp ulterior.model.mdp.MDP pairs pair_transitions pair_rewards can_end discount horizon start
    counts factors counted_shares n_unseen notes final_values layers offered built_from
factors ulterior.model.factors.Factors starts counts probabilities entries outcomes seen
demonstrations ulterior.model.demonstrations.Demonstrations states actions next_states steps
    offsets ordered weights weight_kind groups episode_labels episodes
occupancy ulterior.model.demonstrations.Occupancy masses
features ulterior.model.features.Features pairs matrix names by_pair recipe by_step

deterministic_policy ulterior.model.policies.tabular.DeterministicPolicy pairs chosen
stochastic_policy ulterior.model.policies.tabular.StochasticPolicy pairs table
parametric_policy ulterior.model.policies.parametric.ParametricPolicy encoder function
    distribution parameters
encoder ulterior.model.policies.encoding.Encoder parts names mean variance n_seen
observation_part ulterior.model.policies.encoding.ObservationPart path shape labels complete
lookup ulterior.model.policies.approximators.Lookup n_states n_outputs
linear ulterior.model.policies.approximators.Linear n_inputs n_outputs
perceptron ulterior.model.policies.approximators.MLP sizes
categorical ulterior.model.policies.distributions.Categorical labels vectors
gaussian ulterior.model.policies.distributions.Gaussian low high centre scale

soft_policy ulterior.plan.soft_values.SoftPolicy mdp
solution ulterior.plan.solution.Solution mdp values next_values policy error_bound iterations
    method history relative_values

checkpoint ulterior.estimate.optimiser.Checkpoint start signature weights trace later
fit_specification ulterior.estimate.estimation.FitSpecification fixed l2 errors cluster
    max_iterations
fit - names specification log_likelihood n_observations converged iterations notes
estimate ulterior.estimate.estimates.Estimate names weights covariance flat_directions is_fixed
    is_unidentified is_unbounded l2 objective converged iterations trace errors error_unit
    n_error_units covariance_root nuisance possible_bias omitted_z
linear_fit - *fit *estimate
max_ent_specification ulterior.imitate.maxent.steps.MaxEntSpecification *fit_specification
    estimator solver step_size constant
step_fit - *fit mdp policy features demonstrations step_format
max_ent_fit ulterior.imitate.maxent.irl.MaxEntFit *step_fit *estimate reproduces_expert iterates
neural_reward ulterior.imitate.maxent.neural.NeuralReward *step_fit encoder network parameters

step_format ulterior.io.steps.logs.StepFormat columns first_step unordered frequency_weights
    sampling_weights groups episodes

analysis ulterior.analyse.results.Analysis heading statement columns about notes ranked_by unshown
bootstrap ulterior.analyse.resampling.Bootstrap *analysis draws
check ulterior.analyse.prediction.Check *analysis
choice_rates ulterior.analyse.prediction.ChoiceRates *analysis action variables action_name
discount_profile ulterior.analyse.discount.DiscountProfile *analysis discount interval cutoff
likelihood_ratio ulterior.analyse.comparison.LikelihoodRatio *analysis statistic
    degrees_of_freedom p_value
what_if ulterior.analyse.scenarios.WhatIf *analysis places policy model over along leading
    members network wording
sweep ulterior.analyse.sweeps.Sweep *analysis over along leading wording
elasticities ulterior.analyse.responses.Elasticities *analysis places over
group_fit ulterior.analyse.populations.groups.GroupFit *linear_fit pooled labels index column
drift_fit ulterior.analyse.populations.drifting.DriftFit *group_fit times
foreseen_drift_fit ulterior.analyse.populations.drifting.ForeseenDriftFit *max_ent_fit pooled
    labels index column
class_fit ulterior.analyse.populations.classes.ClassFit *linear_fit pooled labels index shares
    membership
random_fit ulterior.analyse.populations.mixed_logit.RandomFit *linear_fit pooled random log_normal
    correlated draws shares_draws seed simulation_error diverging people

network ulterior.routes.network.Network links nodes tails heads given_turns link_attributes
    turn_attributes unreadable coordinates bend_start bends tips degrees crs centroids zones
    by_destination
by_destination ulterior.routes.by_destination.ByDestination place start links attributes is_whole
trips ulterior.routes.trips.Trips network ids start links weights weight_kind given_as columns
    n_dropped reading
traces ulterior.routes.traces.traces.Traces network ids weights weight_kind columns n_dropped
    reading start times points left_out
match ulterior.routes.traces.matching.Match traces trips probabilities noise is_estimated statuses
    steps along max_gap n_gaps n_breaks
ends ulterior.routes.trips.Ends origin destination first_arrival
route_model ulterior.routes.model.RouteModel network features weights ends closed undetermined
    destination_counts routes
demand ulterior.routes.results.Demand places origins destinations demands columns
flows ulterior.routes.results.Flows links pairs features within_zones
assignment ulterior.routes.traffic.assignment.Assignment *flows model turns congested gap loadings
route_score ulterior.routes.results.Score trips n_dropped

route_features ulterior.routes.features.RouteFeatures names terms categories offsets variables
    n_nests reference reference_weights stretches
stretches ulterior.routes.stretches.Stretches before links longest fewest
panel ulterior.panels.record.Panel contents form texts space features
panel_features ulterior.panels.features.PanelFeatures parts
state_space ulterior.panels.states.StateSpace values codes counted is_sure
choice_sets ulterior.panels.choice_sets.ChoiceSets columns labels options
counted_variable ulterior.panels.variables.Counted levels cells starts outcomes
feature_recipe ulterior.model.recipe.FeatureRecipe names terms categories

route_specification ulterior.routes.fitting.Specification *fit_specification features ends penalty
path_specification ulterior.routes.path_offsets.PathSpecification *route_specification
    longest_stretch fewest_trips
route_fit ulterior.routes.fitting.RouteFit *linear_fit model kept_trips n_trips n_dropped
    reading stored_fingerprint
sightings ulterior.routes.sightings.Sightings network ids weights weight_kind columns n_dropped
    reading start places is_open given_as
sighted_specification ulterior.routes.sighted.fits.SightedSpecification *route_specification sensors
sighted_fit ulterior.routes.sighted.fits.SightedFit *route_fit seen observer_parameters bias
fixes ulterior.routes.traces.fixes.Fixes *traces routes links gone noise notes
trace_specification ulterior.routes.traces.fits.TraceSpecification *sighted_specification noise
    max_gap
trace_fit ulterior.routes.traces.fits.TraceFit *sighted_fit

learned_plan ulterior.learn.model_based.planning.LearnedPlan solution lower upper delta notes
exploration ulterior.learn.model_based.exploration.Exploration policy values returns visits
model_error ulterior.learn.model_based.model_error.ModelError difference identity bound
    tight_bound terms

environment ulterior.learn.simulator.Recipe id options wrappers
episodes ulterior.learn.episodes.Episodes observations actions draws rewards lengths
    last_observations terminated masks
evaluation ulterior.learn.rollouts.Evaluation returns lengths level n_cut stalled
training ulterior.learn.policy_gradient.training.Training policy learner critic settings seed
    recipe budget target_return confirmation adam batches n_tests reward
training_settings ulterior.learn.policy_gradient.training.Settings algorithm discount trace
    kl_radius learning_rate batch_steps reward_to_go batch_episodes entropy exploration weighting
    bold_updates
critic ulterior.learn.policy_gradient.critics.Critic encoder frequencies weights level
neural_critic ulterior.learn.policy_gradient.critics.NeuralCritic encoder parameters adam level
    spread
user_function ulterior.learn.episodes.UserFunction remedy function
adam ulterior.learn.adam.Adam mean square count
exact_training ulterior.learn.policy_gradient.exact.ExactTraining policy parametric curve
    error_bound converged

examples ulterior.imitate.cloning.examples.Examples observations actions episodes encoder
    distribution env_id recipe
trajectories ulterior.imitate.sampled.trajectories.Trajectories observations last_observations
    lengths actions terminated names recipe
cloning ulterior.imitate.cloning.behaviour.Cloning policy n_decisions n_held_out by_episode
    training_loss training_error held_out_loss held_out_error baseline_error env_id recipe
dagger ulterior.imitate.cloning.dagger.Aggregation policy demonstrations seed recipe rounds
    n_learned
dagger_round ulterior.imitate.cloning.dagger.Round observations steps actions mean_return error
    masks

sampled_fit ulterior.imitate.sampled.irl.SampledFit policy iteration at_random budget stops_early
    shortfall trial correction
sampled_iteration ulterior.imitate.sampled.iteration.Iteration matching training averaged closest
    iterates gaps by_chance gradient_squares
sampled_matching ulterior.imitate.sampled.matching.Matching expert features expert_means scale
    has_constant step_limit said can_end endings
reward_trial ulterior.imitate.sampled.trial.RewardTrial policies gaps lengths expert_length fresh
learned_reward ulterior.imitate.sampled.rewards.LearnedReward features weights constant discount
    endings ending_weight
endings ulterior.imitate.sampled.rewards.Endings units shown
expert_units ulterior.imitate.sampled.rewards.ExpertUnits names encoder
network_features ulterior.imitate.sampled.rewards.NetworkFeatures inputs network parameters adam
expression_features ulterior.imitate.sampled.rewards.ExpressionFeatures recipe encoder variables
function_features ulterior.imitate.sampled.rewards.FunctionFeatures names function

bandit - reward_range arms=_labels statistics=_table settings=_settings random_stream=_stream
    n_decisions=_n_decisions n_features=_n_features feature_names=_names waiting=_waiting
    decisions=_journal user_attributes
explore_then_commit ulterior.bandits.online.multi_armed.ExploreThenCommit *bandit n_explore
ucb ulterior.bandits.online.multi_armed.UCB *bandit
klucb ulterior.bandits.online.multi_armed.KLUCB *bandit
thompson_sampling ulterior.bandits.online.multi_armed.ThompsonSampling *bandit
contextual - *bandit ridge=_ridge regression=_model
lin_ucb ulterior.bandits.online.contextual.LinUCB *contextual alpha=_alpha
oracle_bandit - *contextual oracle=_oracle examples=_examples fit_size=_fit_size
epsilon_greedy ulterior.bandits.online.contextual.EpsilonGreedy *oracle_bandit epsilon=_epsilon
    refit_every=_refit_every
contextual_explore_then_commit ulterior.bandits.online.contextual.ContextualExploreThenCommit
    *oracle_bandit n_explore commit_at=_commit_at
ledger ulterior.bandits.online.ledger.Ledger width cells
online_ridge ulterior.bandits.ridge.OnlineRidge ridge factors coefficients
simulation ulterior.bandits.online.simulation.Simulation arms rounds curves n_seeds delay level
regret_curve ulterior.bandits.online.simulation.RegretCurve regret pulls level stuck predictive

log ulterior.bandits.log.Log arms actions rewards propensities contexts reward_range features
    clusters
off_policy_value ulterior.bandits.offline.evaluation.OffPolicyValue importance_weighted
    self_normalized doubly_robust level n_rows effective_sample_size mean_weight max_weight
    logged_mean supported notes
reward_estimate ulterior.bandits.offline.evaluation.RewardEstimate value low high
learned_policy ulterior.bandits.offline.learning.LearnedPolicy arms classifier n_features features
    n_rows shares fingerprint evaluation
linear_oracle ulterior.bandits.offline.oracles.LinearOracle ridge
linear_scores ulterior.bandits.offline.oracles.LinearScores coefficients
"""


class Schema(NamedTuple):
    """A kind's class, by its full name, and the attribute behind each of its public fields."""

    location: str
    attributes: dict[str, str]


def _parse(table: str) -> dict[str, Schema]:
    rows: dict[str, Schema] = {}
    for tag, location, *fields in map(str.split, re.split(r"\n+(?=\S)", table.strip())):
        attributes: dict[str, str] = {}
        for field in fields:
            name, _, attribute = field.partition("=")
            attributes |= rows[name[1:]].attributes if name[0] == "*" else {name: attribute or name}
        rows[tag] = Schema(location, attributes)
    return {tag: schema for tag, schema in rows.items() if schema.location != "-"}


SCHEMAS = _parse(_TABLE)
