/* Folders that only the user may open. */
#include <stdlib.h>
#include <string.h>

#include "base/windows/win32.h"

#include <aclapi.h>
#include <sddl.h>

/* The user as the owner, and a list that inherits nothing and gives them alone the folder and all in it.
 * Release it with LocalFree. */
static int describe_privacy(PSECURITY_DESCRIPTOR *descriptor) {
    union {
        TOKEN_USER user;
        char room[sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE];
    } token_user;
    HANDLE token;
    DWORD size;
    char *sid;
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token))
        return last_code();
    int code = code_of(GetTokenInformation(token, TokenUser, &token_user, sizeof token_user, &size));
    CloseHandle(token);
    if (code || (code = code_of(ConvertSidToStringSidA(token_user.user.User.Sid, &sid))))
        return code;
    char *text = string_format("O:%sD:P(A;OICI;FA;;;%s)", sid, sid);
    code = text ? code_of(ConvertStringSecurityDescriptorToSecurityDescriptorA(text, SDDL_REVISION_1,
                                                                               descriptor, NULL))
                : ERROR_NOT_ENOUGH_MEMORY;
    free(text);
    LocalFree(sid);
    return code;
}

/* Setting a list rewrites that of every file in the folder, so one that is right is left alone. */
static int take_over(wchar_t *path, PSECURITY_DESCRIPTOR wanted) {
    const SECURITY_INFORMATION parts = OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION;
    PSID user, owner;
    PACL private_list, list;
    BOOL is_present, is_default;
    PSECURITY_DESCRIPTOR found;
    if (!GetSecurityDescriptorOwner(wanted, &user, &is_default) ||
        !GetSecurityDescriptorDacl(wanted, &is_present, &private_list, &is_default))
        return last_code();
    DWORD code = GetNamedSecurityInfoW(path, SE_FILE_OBJECT, parts, &owner, NULL, &list, NULL, &found);
    if (code)
        return (int)code;
    bool is_private = owner && EqualSid(owner, user) && list && list->AclSize == private_list->AclSize &&
                      memcmp(list, private_list, list->AclSize) == 0;
    LocalFree(found);
    return is_private
               ? 0
               : (int)SetNamedSecurityInfoW(path, SE_FILE_OBJECT, parts | PROTECTED_DACL_SECURITY_INFORMATION,
                                            user, NULL, private_list, NULL);
}

int system_make_private_folder(const char *path) {
    SECURITY_ATTRIBUTES attributes = {.nLength = sizeof attributes};
    wchar_t *wide = wide_path(path);
    int code = wide ? describe_privacy(&attributes.lpSecurityDescriptor) : last_code();
    if (!code)
        code = code_of(CreateDirectoryW(wide, &attributes));
    if (code == ERROR_ALREADY_EXISTS && os_path_kind(path) == OS_FOLDER)
        code = take_over(wide, attributes.lpSecurityDescriptor);
    LocalFree(attributes.lpSecurityDescriptor);
    free(wide);
    return code;
}
