//! `/v1/load_lora_adapter` and `/v1/unload_lora_adapter`. They read any folder that a client names, so they are off
//! unless the operator asks for them.

use hyper::StatusCode;

use super::error::excerpt;
use super::fields::Fields;
use super::{ApiError, Response, Result, Service, whole};

/// Reads an adapter and gives it a name. It blocks.
pub fn load(service: &Service, fields: &Fields) -> Result<Response> {
    let name = name(service, fields)?;
    if service.args.served_model_name.contains(&name) {
        return Err(fields.invalid("lora_name", "is the model's own name"));
    }
    let source: String = fields.require("lora_path")?;
    if fields.take_or_default("load_inplace")? {
        service.engine.replace_adapter(&name, source)?;
    } else {
        service.engine.load_adapter(&name, source)?;
    }
    Ok(success(&name, "added"))
}

/// Takes an adapter's name away.
pub fn unload(service: &Service, fields: &Fields) -> Result<Response> {
    let name = name(service, fields)?;
    if !service.engine.unload_adapter(&name) {
        let message = format!("The adapter `{}` is not loaded.", excerpt(&name));
        return Err(ApiError::new(StatusCode::NOT_FOUND, message).about("lora_name"));
    }
    Ok(success(&name, "removed"))
}

fn name(service: &Service, fields: &Fields) -> Result<String> {
    if !service.args.adapters_may_change {
        let message = "this route is off; start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora";
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    }
    fields.require("lora_name")
}

/// Scripts that were written for vLLM look for these words.
fn success(name: &str, done: &str) -> Response {
    whole("text/plain; charset=utf-8", format!("Success: LoRA adapter '{name}' {done} successfully.").into())
}
