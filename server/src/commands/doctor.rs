//! `jumar doctor`.

use super::{Outcome, print, remark, warn_of};
use crate::cli::DoctorArgs;

pub fn run(args: &DoctorArgs) -> Outcome {
    let mut notes = Vec::new();
    let settings = args.settings(&mut notes)?;
    warn_of(&notes);
    // The file is written at each stage, so that a bad path fails at once and a hang leaves what came before.
    let save = |text: &str| match &args.report {
        Some(path) => std::fs::write(path, text).map_err(|error| format!("cannot write --report {path:?}: {error}")),
        None => Ok(()),
    };
    save("The checks did not finish.\n")?;
    let mut diagnosis = jumar::doctor(&settings);
    if args.report.is_some() {
        save(&format!("{diagnosis}\nThe timing did not finish.\n"))?;
        remark(format_args!("The checks have ended. Timing the choices can take minutes.\n"));
        diagnosis.time_choices(&settings);
    }
    let text = diagnosis.to_string();
    let saved = save(&text);
    print(&text)?;
    saved?;
    if diagnosis.passed() { Ok(()) } else { Err("the device did not pass; the report says why".into()) }
}
