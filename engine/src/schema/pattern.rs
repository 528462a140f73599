//! The regular expressions in schemas, which are written for JavaScript or for Python.

/// Cuts a pattern into escapes, classes and single characters.
fn atoms(pattern: &str) -> Vec<&str> {
    let mut atoms = Vec::new();
    let mut start = 0;
    let mut escaped = false;
    let mut in_class = false;
    for (at, letter) in pattern.char_indices() {
        match letter {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            '[' => in_class = true,
            ']' => in_class = false,
            _ => {}
        }
        if !escaped && !in_class {
            atoms.push(&pattern[start..at + letter.len_utf8()]);
            start = at + letter.len_utf8();
        }
    }
    atoms.extend(Some(&pattern[start..]).filter(|rest| !rest.is_empty()));
    atoms
}

/// The same pattern, without the spellings that only some engines know.
pub(super) fn portable(pattern: &str) -> String {
    let atoms = atoms(pattern);
    let mut respelled = String::new();
    for (at, &atom) in atoms.iter().enumerate() {
        match atom {
            r"\A" => respelled += "^",
            r"\Z" | r"\z" => respelled += "$",
            "[^]" => respelled += r"[\s\S]",
            "{" if is_literal_brace(&atoms[..at], &atoms[at + 1..]) => respelled += r"\{",
            "{" if atoms.get(at + 1) == Some(&",") => respelled += "{0",
            _ if atom.starts_with('[') => respelled.extend(["[", &class(&atom[1..])]),
            _ => respelled += atom,
        }
    }
    respelled
}

/// Whether a brace between these atoms opens neither a count nor the name in an escape such as `\p{L}`.
fn is_literal_brace(before: &[&str], after: &[&str]) -> bool {
    let is_in_count = |atom: &&&str| atom.starts_with(|first: char| first.is_ascii_digit() || first == ',');
    let count = after.iter().take_while(is_in_count).count();
    let opens_count = count > 0 && after.get(count) == Some(&"}");
    !opens_count && !matches!(before, [.., r"\p" | r"\P" | r"\u" | r"\x"])
}

/// In a class, Rust reads `[`, `&&` and `~~` as operators, and refuses `\0` and a hyphen beside a shorthand.
fn class(inside: &str) -> String {
    let shorthands = [r"\w", r"\d", r"\s", r"\W", r"\D", r"\S"];
    let mut respelled = String::new();
    let mut escaped = false;
    for (at, letter) in inside.char_indices() {
        let (before, after) = (&inside[..at], &inside[at + letter.len_utf8()..]);
        let is_lone_hyphen = letter == '-'
            && shorthands.iter().any(|shorthand| before.ends_with(shorthand) || after.starts_with(shorthand));
        if !escaped && (is_lone_hyphen || matches!(letter, '[' | '&' | '~')) {
            respelled.push('\\');
        }
        if escaped && letter == '0' && !after.starts_with(|next: char| next.is_ascii_digit()) {
            respelled += "x0";
        }
        respelled.push(letter);
        escaped = !escaped && letter == '\\';
    }
    respelled
}

/// Patterns that an automaton can match, and that every text fits which fits `pattern`.
///
/// A lookahead at the very start is a pattern of its own, so rules for passwords stay exact. Other assertions are left
/// out, and a pattern that an automaton still cannot match gives none.
pub(super) fn enforceable(pattern: &str) -> Vec<String> {
    let atoms = atoms(pattern);
    let mut plain = String::new();
    let mut lookaheads = Vec::new();
    let mut at = 0;
    while let Some(&atom) = atoms.get(at) {
        let rest = &atoms[at..];
        if matches!(rest, ["(", "?", "=" | "!", ..] | ["(", "?", "<", "=" | "!", ..]) {
            let Some(length) = group_length(rest) else { return Vec::new() };
            if plain == "^" && rest[2] == "=" {
                lookaheads.push(format!("^(?:{})", rest[3..length - 1].concat()));
            }
            at += length;
            continue;
        }
        if !matches!(atom, r"\b" | r"\B") {
            plain += atom;
        }
        at += 1;
    }
    if has_alternatives(&atoms) {
        lookaheads.clear();
    }
    lookaheads.into_iter().chain([plain]).filter(|pattern| is_regular(pattern)).collect()
}

/// How deep in groups each atom leaves the pattern.
fn depths<'a>(atoms: &'a [&str]) -> impl Iterator<Item = isize> + 'a {
    atoms.iter().scan(0, |depth, &atom| {
        *depth += isize::from(atom == "(") - isize::from(atom == ")");
        Some(*depth)
    })
}

/// The number of atoms in the group that `atoms` start with.
fn group_length(atoms: &[&str]) -> Option<usize> {
    depths(atoms).position(|depth| depth == 0).map(|last| last + 1)
}

fn has_alternatives(atoms: &[&str]) -> bool {
    atoms.iter().zip(depths(atoms)).any(|(&atom, depth)| atom == "|" && depth == 0)
}

fn is_regular(pattern: &str) -> bool {
    let mut builder = llguidance::derivre::RegexBuilder::new();
    builder.mk_regex_for_serach(&llguidance::regex_to_lark(pattern, "dw")).is_ok()
}

/// A pattern for just these texts.
pub(super) fn one_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    format!("^(?:{})$", texts.map(regex_syntax::escape).collect::<Vec<_>>().join("|"))
}
