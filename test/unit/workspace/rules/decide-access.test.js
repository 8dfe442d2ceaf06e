import t from 'tap';
import { decideAccess } from '../../../../src/workspace/rules/decide-access.ts';

const decideAllOperations = ({ hide, protect, ...properties }) =>
  ['read', 'write', 'remove'].map((operation) =>
    decideAccess(operation, {
      guards: { hide: hide && { mode: hide }, protect: protect && { mode: protect } },
      ...{ type: 'file', isPublic: false, standIn: undefined, ...properties },
    }),
  );

t.test('decideAccess returns the expected effect of a read, a write and a removal for each guard', async (t) => {
  for (const [properties, expected] of [
    [{}, 'allow allow allow'],
    [{ hide: 'always', isPublic: true }, 'absent refuse refuse'],
    [{ hide: 'unreadable' }, 'refuse refuse refuse'],
    [{ hide: 'uncommitted' }, 'absent refuse refuse'],
    [{ hide: 'uncommitted', type: 'absent' }, 'absent shadow shadow'],
    [{ hide: 'uncommitted', isPublic: true }, 'snapshot shadow shadow'],
    [{ hide: 'uncommitted', standIn: 'dotenv' }, 'standIn refuse refuse'],
    [{ hide: 'uncommitted', standIn: 'settings' }, 'standIn shadow refuse'],
    [{ hide: 'uncommitted', standIn: 'dotenv', gitStatus: 'untracked' }, 'absent shadow shadow'],
    [{ hide: 'uncommitted', standIn: 'dotenv', gitStatus: 'committed' }, 'committedVersion shadow shadow'],
    [{ hide: 'uncommitted', standIn: 'dotenv', gitStatus: 'staged' }, 'refuse shadow shadow'],
    [{ protect: 'refuse' }, 'allow refuse refuse'],
    [{ protect: 'quarantine' }, 'allow shadow shadow'],
    [{ protect: 'gitConfig' }, 'snapshot refuse shadow'],
    [{ protect: 'gitConfig', type: 'absent' }, 'absent shadow shadow'],
  ])
    t.equal(decideAllOperations(properties).join(' '), expected, JSON.stringify(properties));
});
