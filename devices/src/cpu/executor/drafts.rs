//! Runs a program's drafter at the end of a step.

use super::Executor;
use crate::drafting::{self, Settled};
use crate::sampling::argmax;
use crate::{Extent, PlanId, Result, SpanOutput, Step, TokenId};

impl Executor {
    /// Adds guesses to the `answers` of a step whose rows had these `tokens`. The step's own ops must have ended.
    pub(super) fn draft(&self, step: &Step, tokens: &[TokenId], answers: &mut [SpanOutput]) -> Result<()> {
        if self.program.drafter.is_none() {
            return Ok(());
        }
        let following = &self.crew.shards().broadcast(|| self.samplers.following(step))?;
        let run = &mut |plan, pass: &Step| self.run_pass(plan, pass);
        drafting::draft(&self.program, Settled { step, tokens, following }, answers, run)
    }

    /// Every shard has all of the logits, so they all make the same guesses.
    fn run_pass(&self, id: PlanId, pass: &Step) -> Result<Vec<TokenId>> {
        let plan = self.program.plan(id);
        let extent = Extent { rows: pass.tokens.len(), outputs: pass.outputs() };
        let frame = self.frame(pass, pass.tokens.clone(), id, extent);
        for node in 0..plan.nodes.len() {
            // SAFETY: the ops run one at a time, and no step runs beside them.
            unsafe { frame.run(&self.pool, node) }?;
        }
        let Some(logits) = plan.logits() else { return Ok(Vec::new()) };
        // Logits that are not finite make a bad guess, which is no reason to fail a request.
        let best = |row| argmax(&frame.values.row(logits.value, row)[..logits.vocabulary]).unwrap_or(0);
        Ok(self.pool.map(extent.outputs, &best))
    }
}
