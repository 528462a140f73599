//! Runs a program's drafter at the end of a step.

use super::ops::Context;
use super::{ReferenceDevice, out_of_order};
use crate::drafting::{self, Settled};
use crate::sampling::argmax;
use crate::{Extent, Group, PlanId, Result, Step, StepOutput, TokenId};

impl ReferenceDevice {
    /// Adds guesses to the output of the step that has just been sampled.
    pub(super) fn draft(&mut self, mut output: StepOutput) -> Result<StepOutput> {
        let (program, _) = self.installed.as_ref().ok_or_else(out_of_order)?;
        let (step, _) = self.step.clone().ok_or_else(out_of_order)?;
        let program = program.clone();
        if program.drafter.is_none() {
            return Ok(output);
        }
        // Only the first shard has sampled. An f32 holds every token exactly, and turns back into `NO_TOKEN` too.
        let own = self.samplers.following(&step).into_iter().map(|token| token as f32).collect();
        let all = self.exchange.share(self.rank, Group::Shards, &vec![own])?;
        let following: Vec<TokenId> = all[0][0].iter().map(|&token| token as TokenId).collect();
        let settled = Settled { step: &step, tokens: &self.samplers.tokens(&step), following: &following };
        drafting::draft(&program, settled, &mut output.spans, &mut |plan, pass| self.run_pass(plan, pass))?;
        Ok(output)
    }

    fn run_pass(&mut self, plan: PlanId, pass: &Step) -> Result<Vec<TokenId>> {
        self.state.clear_arena();
        let context = self.context()?;
        let plan = context.program.plan(plan);
        let extent = Extent { rows: pass.tokens.len(), outputs: pass.outputs() };
        let mut context = Context { plan, step: pass, extent, ..context };
        for node in &plan.nodes {
            context.run(&node.op)?;
        }
        let Some(logits) = plan.logits() else { return Ok(Vec::new()) };
        Ok(context.read(logits.value).iter().map(|row| argmax(&row[..logits.vocabulary]).unwrap_or(0)).collect())
    }
}
