//! Reads the text of `/proc/PID/uid_map` and `gid_map`.

use super::IdSpan;

/// The error is the first line that is not three numbers.
pub fn parse(text: &str) -> Result<Vec<IdSpan>, &str> {
    text.lines().map(|line| span(line).ok_or(line)).collect()
}

fn span(line: &str) -> Option<IdSpan> {
    let numbers = line.split_whitespace().map(|number| number.parse().ok());
    let [container, host, count] = numbers.collect::<Option<Vec<u32>>>()?.try_into().ok()?;
    Some(IdSpan {
        container,
        host,
        count,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_is_read_whole_or_not_at_all() {
        let spans = parse("         0    1048576      65536\n 65536 7 1\n").unwrap();
        let numbers = spans.iter().map(|s| [s.container, s.host, s.count]);
        assert_eq!(
            Vec::from_iter(numbers),
            [[0, 1_048_576, 65_536], [65_536, 7, 1]]
        );
        for bad in ["0 1", "0 1 2 3", "0 -1 2", "0 4294967296 1"] {
            assert_eq!(parse(&format!("0 0 1\n{bad}\n")), Err(bad));
        }
    }
}
