//! Orders steps by their dependencies.

/// The state of a step in the depth-first search.
#[derive(Clone, Copy, PartialEq)]
enum VisitState {
    Unvisited,
    OnPath,
    Finished,
}

/// Returns the step IDs, each after all of its dependencies. `dependencies[0]` lists the dependencies of step 1, and
/// an ID that names no step is ignored.
///
/// The error is a dependency cycle, whose first and last IDs are equal.
pub(crate) fn sort_topologically(dependencies: &[&[usize]]) -> Result<Vec<usize>, Vec<usize>> {
    let mut states = vec![VisitState::Unvisited; dependencies.len()];
    let mut order = Vec::with_capacity(dependencies.len());

    for start_id in 1..=dependencies.len() {
        if states[start_id - 1] == VisitState::Finished {
            continue;
        }
        // The search uses an explicit stack, because a chain of dependencies may be thousands of steps long.
        let mut path = vec![(start_id, dependencies[start_id - 1].iter())];
        while let Some((id, unexplored)) = path.last_mut() {
            states[*id - 1] = VisitState::OnPath;
            let Some(&next_id) = unexplored.next() else {
                states[*id - 1] = VisitState::Finished;
                order.push(*id);
                path.pop();
                continue;
            };
            match states.get(next_id.wrapping_sub(1)) {
                Some(VisitState::Unvisited) => path.push((next_id, dependencies[next_id - 1].iter())),
                Some(VisitState::OnPath) => {
                    return Err(path
                        .iter()
                        .map(|(id, _)| *id)
                        .skip_while(|id| *id != next_id)
                        .chain([next_id])
                        .collect());
                }
                Some(VisitState::Finished) | None => {}
            }
        }
    }
    Ok(order)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(512))]

        #[test]
        fn returns_valid_order_or_valid_cycle(dependencies in vec(vec(0..12usize, 0..3), 0..8)) {
            match sort_topologically(&dependencies.iter().map(Vec::as_slice).collect::<Vec<_>>()) {
                Ok(order) => {
                    prop_assert_eq!(order.len(), dependencies.len());
                    for (index, id) in order.iter().enumerate() {
                        prop_assert!(
                            dependencies[id - 1].iter().all(|dependency| !order[index..].contains(dependency))
                        );
                    }
                }
                Err(cycle) => {
                    prop_assert!(cycle.len() > 1 && cycle.first() == cycle.last());
                    prop_assert!(cycle.windows(2).all(|pair| dependencies[pair[0] - 1].contains(&pair[1])));
                }
            }
        }
    }
}
