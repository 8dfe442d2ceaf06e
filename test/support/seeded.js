// Randomized tests are deterministic: only these variables change their cases.
export const SEED = Number(process.env.CORDON_TEST_SEED ?? 1);
/** The multiplier for each test's number of cases. */
export const ROUND_MULTIPLIER = Number(process.env.CORDON_TEST_SCALE ?? 1);

/** Returns the fast-check parameters for `caseCount` cases, scaled by SCALE. */
export const getRunParameters = (caseCount) => ({ seed: SEED, numRuns: Math.ceil(caseCount * ROUND_MULTIPLIER) });
