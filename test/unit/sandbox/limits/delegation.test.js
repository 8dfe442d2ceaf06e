// test/conformance/vm/ tests the same rules on a real kernel.
import t from 'tap';
import { findDelegationFailure } from '../../../../src/sandbox/limits/delegation.ts';

const userOwnedState = {
  path: '/x',
  uid: 1000,
  ownerUid: 1000,
  hasDelegationMarker: false,
  isShared: false,
  controllers: ['memory', 'pids'],
};

t.test('findDelegationFailure requires ownership, exclusive use and both controllers', async (t) => {
  t.equal(findDelegationFailure(userOwnedState), undefined);
  t.match(findDelegationFailure({ ...userOwnedState, ownerUid: 0 }), 'not delegated');
  t.match(findDelegationFailure({ ...userOwnedState, isShared: true }), 'contains other processes');
  t.match(findDelegationFailure({ ...userOwnedState, controllers: ['pids'] }), 'no memory controller');
});

t.test('findDelegationFailure requires the delegation marker for root', async (t) => {
  const rootOwnedState = { ...userOwnedState, uid: 0, ownerUid: 0 };
  t.equal(findDelegationFailure({ ...rootOwnedState, hasDelegationMarker: true }), undefined);
  t.match(findDelegationFailure(rootOwnedState), 'not delegated');
  t.match(findDelegationFailure({ ...rootOwnedState, hasDelegationMarker: true, ownerUid: 1000 }), 'not delegated');
});
