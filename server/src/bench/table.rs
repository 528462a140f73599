//! The results as CSV, in the columns of vllm-ascend's published table, and the comparison of two runs.

use std::path::Path;
use std::time::Duration;

use super::client::Timing;

const FIGURES: [&str; 6] =
    ["ttft_mean_ms", "ttft_p99_ms", "tpot_mean_ms", "tpot_p99_ms", "requests_per_s", "output_tokens_per_s"];

/// The figures at one number of clients.
#[derive(Debug, PartialEq)]
pub struct Row {
    concurrency: usize,
    mode: String,
    /// In the order of [`FIGURES`].
    figures: [f64; 6],
}

impl Row {
    /// Sums up requests that took `elapsed` in all.
    pub fn new(concurrency: usize, mode: &str, timings: &[Timing], elapsed: Duration) -> Self {
        let millis = |time: Duration| 1000.0 * time.as_secs_f64();
        let (ttft_mean, ttft_p99) = mean_and_p99(timings.iter().map(|one| millis(one.first_token)).collect());
        let per_token = |one: &Timing| millis(one.latency - one.first_token) / (one.tokens - 1) as f64;
        let (tpot_mean, tpot_p99) = mean_and_p99(timings.iter().filter(|one| one.tokens > 1).map(per_token).collect());
        let rate = |count: usize| count as f64 / elapsed.as_secs_f64();
        let tokens = timings.iter().map(|one| one.tokens).sum();
        let figures = [ttft_mean, ttft_p99, tpot_mean, tpot_p99, rate(timings.len()), rate(tokens)];
        Self { concurrency, mode: printable(mode), figures }
    }

    /// The row as a line of CSV.
    pub fn line(&self) -> String {
        let names = [self.concurrency.to_string(), self.mode.clone()];
        csv_line(names.into_iter().chain(self.figures.map(|figure| format!("{figure:.2}"))))
    }
}

fn csv_line(cells: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(cells).expect("a vector takes any record");
    let bytes = writer.into_inner().expect("a vector takes any record");
    String::from_utf8(bytes).expect("the cells are text")
}

/// A label must not break its row, nor steer the terminal.
fn printable(label: &str) -> String {
    label.replace(char::is_control, " ")
}

/// The percentile is interpolated, as NumPy's is.
fn mean_and_p99(mut values: Vec<f64>) -> (f64, f64) {
    let Some(last) = values.len().checked_sub(1) else { return (0.0, 0.0) };
    values.sort_by(f64::total_cmp);
    let place = 0.99 * last as f64;
    let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
    (values.iter().sum::<f64>() / values.len() as f64, below + (above - below) * place.fract())
}

/// The first line of the CSV.
pub fn header() -> String {
    csv_line(["concurrency", "mode"].into_iter().chain(FIGURES))
}

/// Reads a saved table, also after a spreadsheet has had it.
pub fn read(path: &Path) -> Result<Vec<Row>, String> {
    crate::text_file::read(path).and_then(|text| parse(&text)).map_err(|cause| format!("{}: {cause}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Row>, String> {
    let no_table = || format!("expected a table with the columns {}", header().trim());
    // Comments and titles may stand above the header.
    let is_header = |line: &str| !line.starts_with('#') && line.to_ascii_lowercase().contains(FIGURES[0]);
    let start: usize = text.split_inclusive('\n').take_while(|line| !is_header(line)).map(str::len).sum();
    let table = &text.as_bytes()[start..];
    let delimiter = *table.iter().find(|byte| b",;\t|".contains(byte)).ok_or_else(no_table)?;
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(delimiter)
        .comment(Some(b'#'))
        .flexible(true)
        .trim(csv::Trim::All)
        .from_reader(table);
    let names = reader.headers().map_err(|error| error.to_string())?.clone();
    let mut record = csv::StringRecord::new();
    let mut rows = Vec::new();
    while reader.read_record(&mut record).map_err(|error| error.to_string())? {
        if record.iter().all(str::is_empty) {
            continue;
        }
        // A record's own position lies before the comments and empty lines above it, so count to its end.
        let line = || text[..start + reader.position().byte() as usize].lines().count();
        let cell = |name: &str| {
            let column = names.iter().position(|column| column.eq_ignore_ascii_case(name)).ok_or_else(no_table)?;
            Ok::<_, String>(record.get(column).unwrap_or(""))
        };
        let number = |name: &str| {
            let text = cell(name)?;
            parse_number(text, delimiter)
                .ok_or_else(|| format!("line {}: {name} is {text:?}, not a number such as 1234.5", line()))
        };
        let mut figures = [0.0; 6];
        for (figure, name) in figures.iter_mut().zip(FIGURES) {
            *figure = number(name)?;
        }
        rows.push(Row { concurrency: number("concurrency")? as usize, mode: printable(cell("mode")?), figures });
    }
    Ok(rows)
}

/// Where semicolons part the cells, a comma is the decimal mark.
fn parse_number(cell: &str, delimiter: u8) -> Option<f64> {
    let number: f64 = if delimiter == b';' { cell.replace(',', ".").parse() } else { cell.parse() }.ok()?;
    number.is_finite().then_some(number)
}

/// Each new row over each old one of the same concurrency.
pub fn compare(old: &[Row], new: &[Row]) -> Result<String, String> {
    let mut lines = vec![["concurrency", "new / old"].iter().chain(&FIGURES).map(|name| (*name).to_owned()).collect()];
    for new in new {
        for old in old.iter().filter(|old| old.concurrency == new.concurrency) {
            let ratios = std::iter::zip(new.figures, old.figures)
                .map(|(new, old)| if old > 0.0 { format!("{:.2}x", new / old) } else { "-".to_owned() });
            let names = [new.concurrency.to_string(), format!("{} / {}", new.mode, old.mode)];
            lines.push(names.into_iter().chain(ratios).collect::<Vec<_>>());
        }
    }
    if lines.len() == 1 {
        return Err("the two runs have no concurrency in common".to_owned());
    }
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let aligned = |line: &Vec<String>| {
        let cells = line.iter().enumerate().map(|(column, cell)| format!("{cell:>0$}", width(column)));
        cells.collect::<Vec<_>>().join("  ") + "\n"
    };
    Ok(lines.iter().map(aligned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row() -> Row {
        let timing = |first, latency, tokens| Timing {
            first_token: Duration::from_millis(first),
            latency: Duration::from_millis(latency),
            tokens,
        };
        Row::new(
            2,
            "a, \"b\"",
            &[timing(100, 300, 11), timing(200, 600, 11), timing(300, 300, 1)],
            Duration::from_secs(2),
        )
    }

    #[test]
    fn figures_are_worked_out_as_vllm_does() {
        assert_eq!(row().line(), "2,\"a, \"\"b\"\"\",200.00,298.00,30.00,39.80,1.50,11.50\n");
    }

    #[test]
    fn a_table_reads_the_same_after_a_spreadsheet() {
        let saved = parse(&format!("# a note, with a comma\n{}{}", header(), row().line())).unwrap();
        let sheet =
            format!("Run 1\r\n{}2;\"a, \"\"b\"\"\";200;298;30;39,8;1,5;11,5\r\n;;;\r\n", header().replace(',', ";"));
        assert_eq!(parse(&sheet).unwrap(), saved);
        assert!(parse(&sheet.replace("298", "1.298,5")).unwrap_err().starts_with("line 3: ttft_p99_ms"));
        assert!(parse(&sheet.replace("298", "NaN")).unwrap_err().starts_with("line 3: ttft_p99_ms"));

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, sheet.replace("\r\n", "\r").replace("a, ", "a,\x1b")).unwrap();
        assert_eq!(read(file.path()).unwrap(), saved);
    }

    #[test]
    fn an_error_names_its_line_below_comments_and_empty_lines() {
        let table = format!("Run 1\n{}{}\n# a \"note\n\n3,b,?", header(), row().line());
        for ending in ["", "\n", "\n\n# the end"] {
            assert!(parse(&format!("{table}{ending}")).unwrap_err().starts_with("line 7: ttft_mean_ms"));
        }
        assert_eq!(parse(&format!("{}{}# the end", header(), row().line())).unwrap().len(), 1);
    }

    #[test]
    fn rows_are_compared_by_concurrency() {
        let faster = Row { mode: "new".to_owned(), figures: row().figures.map(|figure| figure * 1.5), ..row() };
        assert_eq!(compare(&[row(), Row { concurrency: 3, ..row() }], &[faster]).unwrap().matches("1.50x").count(), 6);
        assert!(compare(&[row()], &[Row { concurrency: 3, ..row() }]).is_err());
    }
}
