//! Rewrites a GBNF grammar (`root ::= "a" [0-9]+`), which is what vLLM's clients send, in Lark.
//!
//! Rules without recursion become terminals. Those are matched by an automaton, which is far faster than the parser.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::lark::literal;

enum Piece {
    Name(String),
    Defines,
    /// An operator, a string or a class, already in Lark.
    Lark(String),
}

/// Whether the first rule is defined with `::=`.
pub(super) fn is_gbnf(text: &str) -> bool {
    let first = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    first.is_some_and(|line| line.trim_start_matches(is_in_name).trim_start().starts_with("::="))
}

pub(super) fn to_lark(text: &str) -> Result<String, String> {
    let pieces = pieces(text)?;
    let mut rules: Vec<(&str, Vec<&Piece>)> = Vec::new();
    for (index, piece) in pieces.iter().enumerate() {
        match (piece, pieces.get(index + 1), rules.last_mut()) {
            (Piece::Name(name), Some(Piece::Defines), _) => rules.push((name, Vec::new())),
            (Piece::Defines, _, Some((_, body))) if body.is_empty() => {}
            (Piece::Defines, ..) | (.., None) => return Err("`::=` must follow a rule's name".into()),
            (.., Some((_, body))) => body.push(piece),
        }
    }
    let mut numbers = HashMap::new();
    for (rule, (name, _)) in rules.iter().enumerate() {
        if numbers.insert(*name, rule).is_some() {
            return Err(format!("the rule `{name}` is defined twice"));
        }
    }
    let number = |name: &str| numbers.get(name).copied().ok_or_else(|| format!("the rule `{name}` is not defined"));

    // A rule is a terminal once all that it uses are.
    let mut users = vec![Vec::new(); rules.len()];
    let mut unsettled = vec![0; rules.len()];
    for (rule, (_, body)) in rules.iter().enumerate() {
        for piece in body {
            if let Piece::Name(name) = piece {
                users[number(name)?].push(rule);
                unsettled[rule] += 1;
            }
        }
    }
    let mut terminals: Vec<usize> = (0..rules.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(terminal) = terminals.pop() {
        for &user in &users[terminal] {
            unsettled[user] -= 1;
            terminals.extend((unsettled[user] == 0).then_some(user));
        }
    }

    let symbol = |rule: usize| if unsettled[rule] == 0 { format!("T{rule}") } else { format!("r{rule}") };
    let mut lark = format!("start: {}", symbol(number("root")?));
    for (rule, (_, body)) in rules.iter().enumerate() {
        lark += &format!("\n{}:", symbol(rule));
        for piece in body {
            match piece {
                Piece::Name(name) => lark += &format!(" {}", symbol(number(name)?)),
                Piece::Lark(text) => lark += &format!(" {text}"),
                Piece::Defines => {}
            }
        }
    }
    Ok(lark)
}

fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '-' || letter == '_'
}

fn pieces(text: &str) -> Result<Vec<Piece>, String> {
    let mut letters = text.chars().peekable();
    let mut pieces = Vec::new();
    while let Some(letter) = letters.next() {
        let mut run =
            |keep: fn(char) -> bool| std::iter::from_fn(|| letters.next_if(|&next| keep(next))).collect::<String>();
        pieces.push(match letter {
            '#' => {
                run(|next| next != '\n');
                continue;
            }
            _ if letter.is_whitespace() => continue,
            _ if is_in_name(letter) => Piece::Name(format!("{letter}{}", run(is_in_name))),
            ':' if run(|next| next == ':' || next == '=') == ":=" => Piece::Defines,
            '{' => Piece::Lark(format!("{{{}", run(|next| next.is_ascii_digit() || next == ',' || next == ' '))),
            '(' | ')' | '|' | '*' | '+' | '?' | '}' => Piece::Lark(letter.into()),
            '.' => Piece::Lark("/(?s:.)/".into()),
            '"' => Piece::Lark(literal(
                &until('"', &mut letters)?.into_iter().map(|(letter, _)| letter).collect::<String>(),
            )),
            '[' => Piece::Lark(class(&until(']', &mut letters)?)),
            _ => return Err(format!("{letter:?} is out of place")),
        });
    }
    Ok(pieces)
}

/// The characters up to `end`, each with whether it was escaped.
fn until(end: char, letters: &mut Peekable<Chars<'_>>) -> Result<Vec<(char, bool)>, String> {
    let unclosed = || format!("a closing {end:?} is missing");
    let mut found = Vec::new();
    loop {
        match letters.next().ok_or_else(unclosed)? {
            letter if letter == end => return Ok(found),
            '\\' => {
                let kind = letters.next().ok_or_else(unclosed)?;
                let mut hex = |digits| {
                    let code = u32::from_str_radix(&letters.take(digits).collect::<String>(), 16).ok();
                    code.and_then(char::from_u32).ok_or_else(|| format!("`\\{kind}` needs a character's code"))
                };
                let letter = match kind {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    'x' => hex(2)?,
                    'u' => hex(4)?,
                    'U' => hex(8)?,
                    _ if kind.is_alphanumeric() => return Err(format!("`\\{kind}` is no escape")),
                    _ => kind,
                };
                found.push((letter, true));
            }
            letter => found.push((letter, false)),
        }
    }
}

fn class(letters: &[(char, bool)]) -> String {
    let first = usize::from(letters.first() == Some(&('^', false)));
    let spelled = letters.iter().enumerate().map(|(index, &(letter, escaped))| match letter {
        '^' if index < first => "^".into(),
        '-' if !escaped && index > first && index + 1 < letters.len() => "-".into(),
        _ => format!(r"\x{{{:x}}}", u32::from(letter)),
    });
    format!("/[{}]/", spelled.collect::<String>())
}
