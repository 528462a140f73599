//! Decides which plans there are, which steps each of them runs, and which of those are recorded.

use std::fmt;

use jumar_actors::{BucketRoute, Routes};
use jumar_devices::{Capabilities, Extent, PlanId};

use crate::{Error, ExecutionMode, Result, Settings, Switch};

/// A prompt is scored in slices, and the arena has room for the logits of at least this many rows.
const MIN_OUTPUTS: usize = 256;

/// More rows than any device has memory for, and few enough that the arena's size cannot overflow.
const MAX_STEP_TOKENS: usize = 1 << 24;

/// The sizes for which steps with prefill are recorded, the most useful first: a device takes as many as it can
/// afford. Above the largest, a step lasts so long that padding it would cost more than launching its ops.
const TOKEN_BUCKETS: [usize; 14] = [256, 512, 768, 1024, 128, 64, 1536, 2048, 384, 32, 640, 896, 1280, 1792];

/// The same with speculation, under which most such steps only verify a few drafts.
const DRAFT_BUCKETS: [usize; 14] = [32, 256, 8, 512, 128, 16, 1024, 64, 4, 768, 2048, 384, 1536, 192];

/// Which passes make a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe {
    /// It runs only steps in which every span has one row.
    pub decode: bool,
    pub fused: bool,
    pub fork: bool,
    pub prefetch: bool,
    pub flashcomm: bool,
}

impl Recipe {
    pub fn row_multiple(&self, shards: usize) -> usize {
        if self.flashcomm { shards } else { 1 }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.decode { "decode" } else { "prefill" })?;
        let features = [
            (self.fused, "fused"),
            (self.fork, "forked"),
            (self.prefetch, "prefetching"),
            (self.flashcomm, "FlashComm"),
        ];
        for (on, feature) in features {
            if on {
                write!(f, ", {feature}")?;
            }
        }
        Ok(())
    }
}

/// What all ranks must agree on.
#[derive(Debug)]
pub struct Routing {
    /// One for each [`PlanId`].
    pub recipes: Vec<Recipe>,
    pub routes: Routes,
    pub max_extent: Extent,
    pub max_spans: usize,
}

impl Routing {
    /// For a graph whose recordings with prefill have so many `cuts`.
    pub fn new(cuts: usize, capabilities: &Capabilities, shards: usize, settings: &Settings) -> Result<Self> {
        let scheduling = &settings.scheduling;
        let tokens = scheduling.max_step_tokens.unwrap_or(capabilities.step_tokens);
        if !(1..=MAX_STEP_TOKENS).contains(&tokens) {
            let limit = format!("the most tokens in a step must be from 1 to {MAX_STEP_TOKENS}, not {tokens}");
            return Err(Error::Startup(limit));
        }
        if scheduling.max_sequences == 0 {
            return Err(Error::Startup("the most sequences in a step must be at least 1".into()));
        }
        if settings.execution.batch_buckets.iter().flatten().any(|&bucket| bucket == 0) {
            return Err(Error::Startup("a batch bucket must hold at least 1 sequence; leave out the 0".into()));
        }
        let max_spans = tokens.min(scheduling.max_sequences);
        let drafts = scheduling.draft_tokens().min(tokens);
        let outputs = tokens.min(MIN_OUTPUTS.max(max_spans * (1 + drafts)));

        let mut router = Router { capabilities, settings, shards, recipes: Vec::new() };
        let decode = router.routes(true, max_spans, router.batch_buckets(max_spans));
        let prefill = router.routes(false, tokens, router.token_buckets(tokens, cuts));
        let largest = |routes: &[BucketRoute]| routes.last().map_or(0, |route| route.max_rows);
        // A recorded decode step may compute logits for its padding too.
        let max_extent = Extent { rows: largest(&prefill), outputs: outputs.max(largest(&decode)) };
        let routes = Routes { decode, prefill, fixed_shapes: capabilities.fixed_shapes };
        Ok(Self { recipes: router.recipes, routes, max_extent, max_spans })
    }
}

struct Router<'a> {
    capabilities: &'a Capabilities,
    settings: &'a Settings,
    shards: usize,
    recipes: Vec<Recipe>,
}

impl Router<'_> {
    fn batch_buckets(&self, max_spans: usize) -> Vec<usize> {
        // Doubling, then in strides that pad a batch by less than 32 rows or a quarter.
        let next = |&rows: &usize| (rows < max_spans).then(|| rows + rows.min(32).max((1 << rows.ilog2()) / 4));
        match &self.settings.execution.batch_buckets {
            _ if self.settings.execution.mode == ExecutionMode::Eager => Vec::new(),
            Some(buckets) => buckets.clone(),
            None if self.capabilities.fixed_shapes => std::iter::successors(Some(1), next).collect(),
            None => vec![max_spans],
        }
    }

    fn token_buckets(&self, tokens: usize, cuts: usize) -> Vec<usize> {
        if self.settings.execution.mode != ExecutionMode::Full {
            return Vec::new();
        }
        if !self.capabilities.fixed_shapes {
            return vec![tokens];
        }
        let mut buckets = Vec::new();
        let sizes = if self.settings.scheduling.draft_tokens() > 0 { DRAFT_BUCKETS } else { TOKEN_BUCKETS };
        for bucket in sizes.map(|bucket| bucket.min(tokens)) {
            if !buckets.contains(&bucket) {
                buckets.push(bucket);
            }
        }
        buckets.truncate(self.capabilities.piece_budget.map_or(usize::MAX, |pieces| pieces / (cuts + 1)));
        buckets
    }

    /// Routes for steps of up to `most` rows, recorded as far as the buckets reach.
    fn routes(&mut self, decode: bool, most: usize, buckets: Vec<usize>) -> Vec<BucketRoute> {
        let recorded_rows = buckets.iter().max().map(|&bucket| bucket.min(most));
        let is_recorded = |rows: usize| recorded_rows.is_some_and(|recorded| rows <= recorded);
        let mut ends = buckets;
        ends.push(most);
        // A route also ends where the recipe changes, unless that would take one more recording of a fixed shape.
        for limit in [self.settings.parallel.flashcomm_threshold, self.settings.execution.prefetch_max_tokens] {
            let recorded = is_recorded(limit);
            let changes = || self.recipe(decode, limit, recorded) != self.recipe(decode, limit + 1, recorded);
            if (1..most).contains(&limit) && changes() && !(recorded && self.capabilities.fixed_shapes) {
                ends.push(limit);
            }
        }
        ends.sort_unstable();

        let mut routes: Vec<BucketRoute> = Vec::new();
        for rows in ends.into_iter().map(|end| end.min(most)) {
            if routes.last().is_none_or(|route| route.max_rows < rows) {
                let recorded = is_recorded(rows);
                let recipe = self.recipe(decode, rows, recorded);
                let plan = self.plan_of(recipe);
                let row_multiple = recipe.row_multiple(self.shards);
                routes.push(BucketRoute {
                    max_rows: rows.next_multiple_of(row_multiple),
                    plan,
                    row_multiple,
                    recorded,
                });
            }
        }
        routes
    }

    fn recipe(&self, decode: bool, rows: usize, recorded: bool) -> Recipe {
        let Settings { execution, parallel, .. } = self.settings;
        let on = |switch: Switch, gains: bool| switch == Switch::On || switch == Switch::Auto && gains;
        // Only in a recording do events cost the host nothing.
        let streams_gain = recorded && self.capabilities.side_streams_pay;
        let may_prefetch = decode && rows <= execution.prefetch_max_tokens && self.capabilities.cache_bytes > 0;
        Recipe {
            decode,
            fused: execution.mode == ExecutionMode::Full || execution.mode == ExecutionMode::DecodeOnly && decode,
            fork: on(execution.multi_stream, streams_gain),
            prefetch: may_prefetch && on(execution.prefetch, streams_gain),
            flashcomm: self.shards > 1 && on(parallel.flashcomm, rows > parallel.flashcomm_threshold)
                || !decode && parallel.prefill_context_parallel > 1,
        }
    }

    fn plan_of(&mut self, recipe: Recipe) -> PlanId {
        PlanId::new(self.recipes.iter().position(|known| *known == recipe).unwrap_or_else(|| {
            self.recipes.push(recipe);
            self.recipes.len() - 1
        }))
    }
}
