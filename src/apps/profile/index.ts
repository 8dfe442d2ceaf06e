/** The entry point of the `cordon profile` bundle. */
export { diffPolicies } from './diff.ts';
export { createLock, findLockDrift, listPolicyNames } from './lock.ts';
export { compileProfileListing, getProfileSections } from './show.ts';
export { resolveUserPolicy, loadUserPolicy } from './resolved-policy.ts';
export { explainAccess } from './why.ts';
