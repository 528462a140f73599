//! From an [`EmbedRequest`] to what the scheduler takes.

use jumar_devices::sampling::Params;

use super::{Preparer, salt};
use crate::{EmbedRequest, Request, Result};

impl Preparer {
    /// A request for each prompt.
    pub fn prepare_embeddings(&self, request: EmbedRequest) -> Result<Vec<jumar_actors::Request>> {
        let EmbedRequest { prompts, add_special_tokens, priority, cache_salt, cancellation, .. } = request;
        self.check_counts(prompts.len(), prompts.len())?;
        let cache_salt = cache_salt.as_deref().map(salt);
        let options = Request { add_special_tokens, cancellation, ..Request::new("") };

        let mut requests = Vec::with_capacity(prompts.len());
        for mut prompt in prompts {
            options.cancellation.check()?;
            let (tokens, _) = self.tokens(&options, &mut prompt)?;
            let mut request = jumar_actors::Request::plain(tokens, Params::default(), 1);
            request.terms.priority = priority;
            request.terms.cache_salt = cache_salt;
            requests.push(request);
        }
        Ok(requests)
    }
}
